"""Hearing that a sandbox has ended or hit a limit, or that someone has undone its limits or its pause."""

import asyncio
from contextlib import suppress

from inotify_simple import INotify, flags

from quotad.daemon import containment
from quotad.daemon.custody import Custody
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.sandbox import Sandbox
from quotad.kernel.cgroup import CgroupGone
from quotad.runtimes import monitors
from quotad.runtimes.vmm import VmmFailure
from quotad.store.sandbox_record import Monitor

# A runtime removes a cgroup soon after it empties, and the kernel does not say when.
_REMOVAL_CHECKS = (0.05, 0.25, 1.0)
_GUEST_WATCHED_FOR = 0.5
_SWEPT_AT_ONCE = 250
_PAUSED_VMM_CORES = 0.01


class Watch:
    def __init__(self, enforcer: Enforcer, custody: Custody) -> None:
        self._enforcer = enforcer
        self._custody = custody
        self._index = enforcer.index
        self._loop = asyncio.get_running_loop()
        self._inotify = INotify(nonblocking=True)
        self._by_watch: dict[int, Sandbox] = {}
        self._watch_of: dict[str, int] = {}
        self._unswept: list[Sandbox] = []
        custody.on_hold, custody.on_release = self._start, self._stop

    def listen(self) -> None:
        self._loop.add_reader(self._inotify.fileno(), self._cgroups_changed)

    def _start(self, sandbox: Sandbox) -> None:
        # One watch covers the kernel's notices and other programs' writes.
        with suppress(FileNotFoundError):
            watch = self._inotify.add_watch(sandbox.record.cgroup, flags.MODIFY)
            self._by_watch[watch], self._watch_of[sandbox.id] = sandbox, watch
        self.check_cgroup(sandbox)

    def _stop(self, sandbox: Sandbox) -> None:
        self._report_limit_hits(sandbox)
        if (watch := self._watch_of.pop(sandbox.id, None)) is not None:
            self._by_watch.pop(watch, None)
            with suppress(OSError):
                self._inotify.rm_watch(watch)

    def _cgroups_changed(self) -> None:
        watches = {event.wd for event in self._inotify.read(timeout=0)}
        # -1 means that the queue overflowed.
        for watch in list(self._by_watch) if -1 in watches else watches:
            if sandbox := self._by_watch.get(watch):
                self.check_cgroup(sandbox)

    def check_cgroup(self, sandbox: Sandbox) -> None:
        if sandbox.releasing:
            return
        held = sandbox.held
        session, hold = held.session, held.session.posture.hold
        self._report_limit_hits(sandbox)
        repaired = sandbox.configure(session.effective, hold)
        with suppress(CgroupGone):
            settled, monitor = not sandbox.holds_under_way, sandbox.record.monitor
            if monitor and sandbox.state == "exited":
                monitor.asked_to_pause = monitor.confirmed_paused = False
            thawed = (
                settled and hold == "pause" and not sandbox.is_frozen and not (monitor and monitor.confirmed_paused)
            )
            if thawed or (settled and hold == "terminate" and sandbox.state != "exited"):
                containment.impose(sandbox, session.effective, hold)
            # systemd thaws an empty unit just before it removes it.
            thawed = thawed and sandbox.state != "exited"
            if repaired or thawed:
                what = sorted(repaired) + ["cgroup.freeze"] * thawed
                self._enforcer.audit.record("repaired", session, sandbox=sandbox.id, what=", ".join(what))
        if sandbox.state != "exited":
            self._enforcer.pause_if_unenforceable(held)
        self._enforcer.evaluate(held)
        self._custody.release_if_over(sandbox)
        for delay in _REMOVAL_CHECKS if sandbox.state == "exited" and not sandbox.releasing else ():
            self._loop.call_later(delay, self._check_removed, sandbox)

    def _check_removed(self, sandbox: Sandbox) -> None:
        if not sandbox.releasing:
            self._custody.release_if_over(sandbox)

    def _report_limit_hits(self, sandbox: Sandbox) -> None:
        session = sandbox.held.session
        with suppress(CgroupGone):
            for rule, count in sandbox.take_limit_hits().items():
                self._enforcer.audit.record("limit_hit", session, sandbox=sandbox.id, rule=rule, count=count)

    def sweep(self) -> None:
        """A share of them each time, in turn, so that a full node at rest stays at rest."""
        self._unswept = self._unswept or self._index.all()
        due, self._unswept = self._unswept[:_SWEPT_AT_ONCE], self._unswept[_SWEPT_AT_ONCE:]
        for sandbox in due:
            if sandbox.id in self._watch_of and sandbox.has_changed_silently():
                self.check_cgroup(sandbox)

    async def check_guests(self) -> None:
        """A guest that its VMM paused is not frozen, and anyone with the VMM's socket can start it again."""
        sandboxes = [each for each in self._index.group("has_vmm", True) if not each.releasing]
        await asyncio.gather(
            *(self._check_guest(each, each.record.monitor) for each in sandboxes if each.record.monitor)
        )

    async def _check_guest(self, sandbox: Sandbox, monitor: Monitor) -> None:
        if not monitor.confirmed_paused or sandbox.turn.locked() or sandbox.state == "exited" or sandbox.is_frozen:
            return
        held, runs = sandbox.held, monitors.is_replaced(monitor)
        with suppress(CgroupGone):
            # Silence proves nothing, as someone else may have the socket, and nor does its word.
            with suppress(VmmFailure):
                async with sandbox.turn:
                    runs = await monitors.ask(monitor, lambda vmm: vmm.is_running(), containment.VMM_DEADLINE)
            before = sandbox.cgroup.cpu_seconds()
            await asyncio.sleep(0 if runs else _GUEST_WATCHED_FOR)
            runs = runs or sandbox.cgroup.cpu_seconds() - before > _GUEST_WATCHED_FOR * _PAUSED_VMM_CORES
            if runs and held.session.posture.hold == "pause" and not sandbox.holds_under_way:
                monitor.confirmed_paused = False
                containment.impose(sandbox, held.session.effective, "pause")
                self._enforcer.audit.record("repaired", held.session, sandbox=sandbox.id, what="the guest's pause")

    async def check_quotas(self) -> None:
        for sandbox in self._index.all():
            if sandbox.record.workspace and sandbox.state != "exited" and sandbox.id in self._watch_of:
                async with self._enforcer.changing:
                    await self._check_quota(sandbox)

    async def _check_quota(self, sandbox: Sandbox) -> None:
        if not sandbox.releasing:
            held = sandbox.held
            if await self._enforcer.hold_space(held, sandbox):
                self._enforcer.audit.record("repaired", held.session, sandbox=sandbox.id, what="the project quota")
            if sandbox.state != "exited":
                self._enforcer.pause_if_unenforceable(held)
