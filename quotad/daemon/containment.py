"""Making the kernel match a session's posture, and reading each step back."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from quotad.core.breaker import Hold
from quotad.core.session import Step
from quotad.daemon.held import Held
from quotad.daemon.sandbox import Sandbox
from quotad.kernel import limits
from quotad.kernel.cgroup import CgroupGone
from quotad.policy.schema import Profile

_READ_BACK_SECONDS = 5.0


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


def contain(held: Held, since: float) -> Coroutine[Any, Any, list[Step]]:
    """Cut, then hold every sandbox, before returning. Await the result to have each step read back."""
    posture = held.session.posture
    steps = []
    if held.account:
        held.account.cut = posture.cut
        done = held.account.cut == posture.cut
        name = "cut" if posture.cut else "reconnect"
        steps.append(Step(step=name, result="done" if done else "failed", seconds=time.monotonic() - since))
    failures: dict[str, str] = {}
    for sandbox in held.sandboxes.values():
        try:
            impose(sandbox, held.session.effective, posture.hold)
        except CgroupGone:
            pass
        except OSError as error:
            failures[sandbox.id] = str(error)
    sandboxes = list(held.sandboxes.values())

    async def read_back() -> list[Step]:
        checks = (_confirm(held, sandbox, posture.hold, failures.get(sandbox.id), since) for sandbox in sandboxes)
        return steps + list(await asyncio.gather(*checks))

    return read_back()


async def _confirm(held: Held, sandbox: Sandbox, hold: Hold, failure: str | None, since: float) -> Step:
    # Polled, because the kernel holds back a cgroup's notices to one in 10 ms.
    wait, deadline = 0.001, time.monotonic() + _READ_BACK_SECONDS
    while failure is None and sandbox.cgroup.exists and not _SHOWS[hold](sandbox):
        if held.session.posture.hold != hold:
            failure = "a later command came first"
        elif time.monotonic() > deadline:
            failure = f"not confirmed in {_READ_BACK_SECONDS:g} s; a process may be stuck in the kernel"
        await asyncio.sleep(wait)
        wait = min(wait * 1.3, 0.1)
    return Step(
        step="resume" if hold == "none" else hold,
        sandbox=sandbox.id,
        result="failed" if failure else "done",
        detail=failure,
        seconds=time.monotonic() - since,
    )
