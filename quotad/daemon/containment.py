"""Making the kernel match a session's posture, and reading each step back."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from quotad.core.breaker import Hold
from quotad.core.session import SUPERSEDED, Step
from quotad.daemon.held import Held
from quotad.daemon.sandbox import Sandbox
from quotad.kernel import limits
from quotad.kernel.cgroup import CgroupGone
from quotad.policy.schema import Profile
from quotad.runtimes import monitors
from quotad.runtimes.vmm import VmmFailure

VMM_DEADLINE = 0.2
_READ_BACK_SECONDS = 5.0
_EVIDENCE_SECONDS = 0.1


def _isolated(sandbox: Sandbox) -> bool:
    most = limits.knobs_for("cpu", limits.ISOLATED_CORES, sandbox.cgroup)["cpu.max"]
    return limits.read_knob(sandbox.cgroup, "cpu.max") <= most


_SHOWS: dict[Hold, Callable[[Sandbox], bool]] = {
    "none": lambda sandbox: sandbox.state != "paused",
    "isolate": _isolated,
    "pause": lambda sandbox: sandbox.state != "running",
    "terminate": lambda sandbox: sandbox.state == "exited",
}


def impose(sandbox: Sandbox, profile: Profile, hold: Hold) -> None:
    if hold == "terminate":
        # This kills frozen processes too, so nothing is thawed first.
        sandbox.cgroup.write("cgroup.kill", 1)
    elif hold == "pause":
        sandbox.cgroup.write("cgroup.freeze", 1)
    else:
        sandbox.apply_limits(profile, hold)
        sandbox.cgroup.write("cgroup.freeze", 0)


class _Holding:
    """One sandbox on its way to a hold."""

    def __init__(self, held: Held, sandbox: Sandbox, since: float) -> None:
        self._held = held
        self._sandbox = sandbox
        self._since = since
        self._hold = held.session.posture.hold
        self._failure: str | None = None
        self._route: str | None = None
        sandbox.holds_under_way += 1
        if self._hold in {"none", "isolate"}:
            self._impose(self._hold)
        # A frozen VMM cannot answer, so it is asked first. Others are frozen before they are killed, for the evidence.
        elif sandbox.record.monitor is None:
            self._impose("pause")

    @property
    def _superseded(self) -> bool:
        return self._held.session.posture.hold != self._hold

    def _impose(self, hold: Hold) -> None:
        try:
            impose(self._sandbox, self._held.session.effective, hold)
        except CgroupGone:
            pass
        except OSError as error:
            self._failure = str(error)

    async def finish(self, evidence: asyncio.Future[Any] | None) -> Step:
        sandbox = self._sandbox
        try:
            async with sandbox.turn:
                if sandbox.record.monitor and not self._superseded:
                    await self._through_vmm()
                elif evidence and self._hold == "terminate":
                    await asyncio.wait([evidence], timeout=_EVIDENCE_SECONDS)
                # A resume that came meanwhile does not save a sandbox that was to be killed.
                if self._hold == "terminate":
                    self._failure = None
                    self._impose("terminate")
            await self._read_back(_READ_BACK_SECONDS)
            if self._hold == "terminate" and not self._failure:
                # Runtimes refuse to clean up a container that looks paused.
                with suppress(CgroupGone):
                    sandbox.cgroup.write("cgroup.freeze", 0)
        finally:
            sandbox.holds_under_way -= 1
        return Step(
            step="resume" if self._hold == "none" else self._hold,
            sandbox=sandbox.id,
            result="failed" if self._failure else "done",
            detail=self._failure or self._route,
            seconds=time.monotonic() - self._since,
        )

    async def _through_vmm(self) -> None:
        sandbox, monitor = self._sandbox, self._sandbox.record.monitor
        assert monitor
        try:
            if sandbox.state == "exited" or (self._hold in {"pause", "terminate"} and sandbox.is_frozen):
                return
            if self._hold == "pause":
                monitor.asked_to_pause = True
                if await monitors.ask(monitor, lambda vmm: vmm.set_running(False), VMM_DEADLINE):
                    raise VmmFailure("it says that the guest still runs")
                monitor.confirmed_paused = True
            elif self._hold == "terminate":
                if not await monitors.ask(monitor, lambda vmm: vmm.quit(), VMM_DEADLINE):
                    return
                await self._read_back(VMM_DEADLINE)
                if self._failure:
                    raise VmmFailure("it did not exit")
            elif monitor.asked_to_pause:
                if not await monitors.ask(monitor, lambda vmm: vmm.set_running(True), _READ_BACK_SECONDS):
                    raise VmmFailure("it says that the guest is still paused")
                monitor.asked_to_pause = monitor.confirmed_paused = False
            else:
                return
            self._route = f"through {monitor.kind}"
        except VmmFailure as error:
            if self._hold in {"none", "isolate"}:
                self._failure = f"{monitor.kind} failed: {error}; resume again once it answers"
                return
            self._route = f"by the kernel, as {monitor.kind} failed: {error}"
            monitor.confirmed_paused = False
            if self._hold == "pause" and not self._superseded:
                self._impose("pause")

    async def _read_back(self, seconds: float) -> None:
        # Polled, because the kernel holds back a cgroup's notices to one in 10 ms.
        sandbox, wait, deadline = self._sandbox, 0.001, time.monotonic() + seconds
        while self._failure is None and sandbox.cgroup.exists and not _SHOWS[self._hold](sandbox):
            if self._superseded and self._hold != "terminate":
                self._failure = SUPERSEDED
            elif time.monotonic() > deadline:
                self._failure = f"not confirmed in {seconds:g} s; a process may be stuck in the kernel"
            await asyncio.sleep(wait)
            wait = min(wait * 1.3, 0.1)


def contain(held: Held, since: float) -> Callable[[asyncio.Future[Any] | None], Coroutine[Any, Any, list[Step]]]:
    """Cut the network, and freeze or thaw, before returning. The result does the rest, and reads it all back."""
    steps = []
    if held.account:
        held.account.follow(held.session.position)
        done = held.account.position is held.session.position
        name = "cut" if held.session.posture.cut else "reconnect"
        steps.append(Step(step=name, result="done" if done else "failed", seconds=time.monotonic() - since))
    holdings = [_Holding(held, sandbox, since) for sandbox in held.sandboxes.values()]

    async def finish(evidence: asyncio.Future[Any] | None) -> list[Step]:
        return steps + list(await asyncio.gather(*(holding.finish(evidence) for holding in holdings)))

    return finish
