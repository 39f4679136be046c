"""What `status` shows. Controls are read back from the kernel, not copied from the policy."""

from contextlib import suppress
from typing import Any

from quotad.core import budgets
from quotad.core.breaker import Position
from quotad.core.session import Session
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.daemon.network import Network, link_bandwidth
from quotad.daemon.sandbox import Sandbox
from quotad.kernel import limits
from quotad.kernel.cgroup import CgroupGone
from quotad.store.sandbox_record import Control, SandboxRecord


async def read_controls(held: Held, sandbox: Sandbox, network: Network) -> None:
    """Refresh `record.controls`. A sandbox that has ended keeps those that it last had."""
    network_fault, rates = await network.read_back(sandbox)
    if sandbox.releasing or not held.account:
        return
    profile = held.session.effective
    faults: dict[str, str | None] = {**sandbox.obstacles(profile), "network": network_fault}
    values: dict[str, float | None] = {"network": None, "breaker.action": None}
    values |= {f"limits.{key}": value for key, value in limits.values_of(profile.limits).items()}
    values |= {f"budgets.{name}": limit for name, limit in held.session.limits.items()}

    if any(rate != link_bandwidth(profile, sandbox) for rate in rates):
        faults["limits.bandwidth"] = "the kernel has another rate"
    for name in budgets.KERNEL_COUNTED:
        if not profile.observes and held.account.limits().get(name) != held.session.limits.get(name):
            faults[f"budgets.{name}"] = "the kernel has another limit"
    if network_fault:
        faults |= dict.fromkeys(
            ["limits.bandwidth", *(f"budgets.{name}" for name in budgets.KERNEL_COUNTED)], network_fault
        )
    with suppress(CgroupGone):
        for key, value in limits.values_of(profile.limits).items():
            faults[f"limits.{key}"] = faults.get(f"limits.{key}") or sandbox.limit_fault(profile, key, value)
        sandbox.record.controls = {
            rule: Control(
                state="unavailable" if faults.get(rule) else "observed" if profile.observes else "enforced",
                limit=value,
                cause=faults.get(rule),
            )
            for rule, value in values.items()
        }


def summary(session: Session) -> dict[str, Any]:
    return {
        "session": session.id,
        "state": session.posture.state,
        "paused_by_hand": session.position is Position.PAUSED_BY_HAND,
        "profile": session.profile.name,
        "mode": session.profile.mode,
        "labels": session.labels,
        "policy_sha256": session.policy_sha256,
        "opened_at": session.opened_at,
        "used": {name: _rounded(session.used.get(name)) for name in budgets.NAMES},
        "budgets": session.limits,
        "overrides": [override.model_dump() for override in session.overrides],
        "trip": session.trip and session.trip.model_dump(exclude={"grace"}) | {"terminate_at": session.grace_ends_at()},
    }


def _rounded(value: float | None) -> float | None:
    return value if value is None else int(value) if value == int(value) else round(value, 6)


def _describe(record: SandboxRecord, state: str) -> dict[str, Any]:
    return {
        "id": record.id,
        "state": state,
        "runtime": record.runtime,
        "cgroup": str(record.cgroup),
        "links": [link.name for link in record.links],
        "addresses": [str(address) for link in record.links for address in link.addresses],
        "controls": {rule: control.model_dump(exclude_none=True) for rule, control in record.controls.items()},
        "limit_hits": record.limit_hits,
    }


def snapshot(enforcer: Enforcer, held: Held) -> dict[str, Any]:
    """A session with its controls as last read back."""
    enforcer.store.commit()
    released = [_describe(record, "exited") for record in enforcer.store.released_sandboxes(held.session.id)]
    live = [_describe(sandbox.record, sandbox.state) for sandbox in held.sandboxes.values()]
    return summary(held.session) | {"sandboxes": released + live}


async def full_status(enforcer: Enforcer, held: Held) -> dict[str, Any]:
    for sandbox in list(held.sandboxes.values()):
        await read_controls(held, sandbox, enforcer.network)
    if held.sandboxes:
        enforcer.evaluate(held)
    return snapshot(enforcer, held)
