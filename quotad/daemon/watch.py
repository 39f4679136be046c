"""Hearing from the kernel that a sandbox has ended or hit a limit, or that someone has undone a guard."""

import asyncio
from contextlib import suppress
from typing import Any

from inotify_simple import INotify, flags

from quotad.daemon import containment
from quotad.daemon.custody import Custody
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.sandbox import Sandbox
from quotad.daemon.tasks import spawn
from quotad.kernel import links
from quotad.kernel.cgroup import CgroupGone, pids_under
from quotad.kernel.notices import LinkNotices, Overflow
from quotad.runtimes import monitors
from quotad.runtimes.vmm import VmmFailure
from quotad.store.sandbox_record import Monitor, SandboxRecord

# A runtime removes a cgroup soon after it empties, and the kernel does not say when.
_REMOVAL_CHECKS = (0.05, 0.25, 1.0)
_REPAIR_RETRY_SECONDS = 1.0
_GUEST_WATCHED_FOR = 0.5
_SWEPT_AT_ONCE = 250
_PAUSED_VMM_CORES = 0.01


def _is_in_namespace(record: SandboxRecord, namespace_id: int) -> bool:
    """Asked afresh, as the id of a namespace that has just ended goes to the next one."""
    sides = (links.host_side(index=link.ifindex) for link in record.links)
    if any(side and side["peer_namespace"] == namespace_id for side in sides):
        return True
    with suppress(OSError):
        networks = map(links.network_of, links.one_in_each_namespace(pids_under(record.cgroup)))
        return namespace_id in map(links.namespace_id_of, networks)
    return False


class Watch:
    def __init__(self, enforcer: Enforcer, custody: Custody) -> None:
        self._enforcer = enforcer
        self._custody = custody
        self._network = enforcer.network
        self._loop = asyncio.get_running_loop()
        self._inotify = INotify(nonblocking=True)
        self._by_watch: dict[int, Sandbox] = {}
        self._watch_of: dict[str, int] = {}
        self._unswept: list[Sandbox] = []
        self._link_notices = LinkNotices()
        self._changed_links: set[int] = set()
        custody.on_hold, custody.on_release = self._start, self._stop
        self._network.on_damage = self._start_repair

    def listen(self) -> None:
        self._loop.add_reader(self._inotify.fileno(), self._cgroups_changed)
        self._loop.add_reader(self._link_notices.socket, self._links_changed)
        self._loop.add_reader(self._network.firewall.notices.socket, self._rules_changed)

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
        held = self._custody.session_of(sandbox)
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
        session = self._custody.session_of(sandbox).session
        with suppress(CgroupGone):
            for rule, count in sandbox.take_limit_hits().items():
                self._enforcer.audit.record("limit_hit", session, sandbox=sandbox.id, rule=rule, count=count)

    def sweep(self) -> None:
        """A share of them each time, in turn, so that a full node at rest stays at rest."""
        self._unswept = self._unswept or list(self._custody.sandboxes.values())
        due, self._unswept = self._unswept[:_SWEPT_AT_ONCE], self._unswept[_SWEPT_AT_ONCE:]
        for sandbox in due:
            if sandbox.id in self._watch_of and sandbox.has_changed_silently():
                self.check_cgroup(sandbox)

    async def check_guests(self) -> None:
        """A guest that its VMM paused is not frozen, and anyone with the VMM's socket can start it again."""
        sandboxes = [each for each in self._custody.with_monitors.values() if not each.releasing]
        await asyncio.gather(
            *(self._check_guest(each, each.record.monitor) for each in sandboxes if each.record.monitor)
        )

    async def _check_guest(self, sandbox: Sandbox, monitor: Monitor) -> None:
        if not monitor.confirmed_paused or sandbox.turn.locked() or sandbox.state == "exited" or sandbox.is_frozen:
            return
        held, runs = self._custody.session_of(sandbox), monitors.is_replaced(monitor)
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
        for sandbox in list(self._custody.sandboxes.values()):
            if sandbox.record.workspace and sandbox.state != "exited" and sandbox.id in self._watch_of:
                async with self._enforcer.changing:
                    await self._check_quota(sandbox)

    async def _check_quota(self, sandbox: Sandbox) -> None:
        if not sandbox.releasing:
            held = self._custody.session_of(sandbox)
            if await self._enforcer.hold_space(held, sandbox):
                self._enforcer.audit.record("repaired", held.session, sandbox=sandbox.id, what="the project quota")
            if sandbox.state != "exited":
                self._enforcer.pause_if_unenforceable(held)

    def _rules_changed(self) -> None:
        if self._network.firewall.was_edited():
            self._start_repair()

    def _start_repair(self) -> None:
        if not self._network.firewall_damaged:
            self._network.firewall_damaged = True
            spawn(self._repair_firewall())

    async def _repair_firewall(self) -> None:
        while True:
            try:
                self._network.firewall_damaged = False
                await self._network.worker(self._network.firewall.rebuild)
            except OSError as error:
                self._network.firewall_damaged = True
                self._enforcer.audit.record("repair_failed", what="nftables table", cause=str(error))
                await asyncio.sleep(_REPAIR_RETRY_SECONDS)
            else:
                self._enforcer.audit.record("repaired", what="nftables table")
                return

    def _links_changed(self) -> None:
        idle = not self._changed_links
        try:
            self._changed_links |= self._link_notices.changed()
        except Overflow:
            self._changed_links.update(self._network.by_ifindex)
        if idle and self._changed_links:
            spawn(self._check_links())

    async def _check_links(self) -> None:
        async with self._enforcer.changing:
            changed, self._changed_links = self._changed_links, set()
            # Held links first: a new link may have the namespace id of one of them that has just gone.
            for ifindex in sorted(changed, key=lambda ifindex: ifindex not in self._network.by_ifindex):
                if sandbox := self._network.by_ifindex.get(ifindex):
                    await self._check_links_of(sandbox)
                elif side := await self._network.worker(links.host_side, index=ifindex):
                    await self._check_other_link(ifindex, side)

    async def _check_other_link(self, ifindex: int, side: dict[str, Any]) -> None:
        peer = side["peer_namespace"]
        for sandbox in list(self._custody.sandboxes.values()):
            record = sandbox.record
            if any(link.bridge == ifindex and link.bridge_mac != side["host_mac"] for link in record.links):
                await self._check_links_of(sandbox)
            elif (
                peer is not None
                and peer in (*record.namespaces, *(link.peer_namespace for link in record.links))
                and await self._network.worker(_is_in_namespace, record, peer)
            ):
                await self._close_stray(sandbox, ifindex, side["name"])

    async def _check_links_of(self, sandbox: Sandbox) -> None:
        network, held, before = self._network, self._custody.session_of(sandbox), sandbox.record.links

        def look() -> tuple[list[links.Link], list[str]]:
            sides = [links.host_side(index=link.ifindex) for link in before]
            now = [link.model_copy(update=side) for link, side in zip(before, sides, strict=True) if side]
            return now, [link.name for link in now if not network.meter.has_filters(link.ifindex)]

        now, bare = await network.worker(look)
        await network.look_for_bypass(sandbox)
        if not sandbox.releasing:
            self._enforcer.pause_if_unenforceable(held)
        if sandbox.releasing or (tuple(now) == before and not bare):
            return
        if not sandbox.cgroup.exists or sandbox.state == "exited":
            self._custody.release_if_over(sandbox)
            if sandbox.releasing:
                return
        kept = {link.ifindex for link in now}
        lost = [address for link in before if link.ifindex not in kept for address in link.addresses]
        network.set_links(sandbox, now)
        self._enforcer.store.save_session(held.session)
        self._custody.flush_flows(lost)
        # A link that is being deleted loses its filters just before it goes.
        with suppress(OSError):
            await network.hold([held], only=sandbox)
            if bare:
                self._enforcer.audit.record(
                    "repaired", held.session, sandbox=sandbox.id, what=f"tc filters on {bare[0]}"
                )

    async def _close_stray(self, sandbox: Sandbox, ifindex: int, name: str) -> None:
        """A link that is plugged into a held sandbox later would be a way round every rule."""
        network = self._network
        if not await network.worker(network.meter.has_filters, ifindex):
            await network.worker(network.meter.attach_filters, ifindex)
            session = self._custody.session_of(sandbox).session
            cause = "it was added after the sandbox was attached; attach again to open it"
            self._enforcer.audit.record("link_closed", session, sandbox=sandbox.id, link=name, cause=cause)
