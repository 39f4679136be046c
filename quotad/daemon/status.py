"""What `status` shows. Controls are read back from the kernel, not copied from the policy."""

import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

from quotad import __version__
from quotad.core import budgets
from quotad.core.breaker import Position
from quotad.core.session import Session
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.daemon.network import Network, link_bandwidth
from quotad.daemon.sandbox import Sandbox
from quotad.kernel import limits
from quotad.kernel.cgroup import CgroupGone
from quotad.kernel.links import addresses_of
from quotad.store.sandbox_record import Control, SandboxRecord

# Most sandboxes have the same ones.
_shared_control = lru_cache(maxsize=256, typed=True)(Control)


async def read_controls(held: Held, sandbox: Sandbox, network: Network) -> None:
    """Refresh `record.controls`. A sandbox that has ended keeps those that it last had."""
    network_fault, rates = await network.read_back(sandbox)
    if sandbox.releasing or not held.account:
        return
    profile = held.session.effective
    faults: dict[str, str | None] = {**sandbox.obstacles(profile)}
    faults["network"] = network_fault = network_fault or faults.get("network")
    values: dict[str, float | None] = {"network": None, "breaker.action": None}
    values |= {f"limits.{key}": value for key, value in limits.values_of(profile.limits).items()}
    values |= {f"budgets.{name}": limit for name, limit in held.session.limits.items()}
    signals = profile.signals.enabled
    faults |= {rule: sandbox.unseen.get(signal.watches) for rule, signal in signals.items()}
    values |= {rule: signal.above for rule, signal in signals.items()}
    only_alerting = {rule for rule, signal in signals.items() if not signal.action}

    if any(rate != link_bandwidth(profile, sandbox) for rate in rates):
        faults["limits.bandwidth"] = "the kernel has another rate"
    for name in budgets.KERNEL_COUNTED:
        if not profile.observes and not held.account.holds(name, held.session.limits):
            faults[f"budgets.{name}"] = "the kernel has another limit"
    if profile.gateway.upstreams and not network.edge.connected:
        faults |= dict.fromkeys(["budgets.api_calls", "budgets.api_usd"], "the edge is not running, so no call passes")
    if network_fault:
        faults |= dict.fromkeys(
            ["limits.bandwidth", *(f"budgets.{name}" for name in budgets.KERNEL_COUNTED)], network_fault
        )
    with suppress(CgroupGone):
        for key, value in limits.values_of(profile.limits).items():
            faults[f"limits.{key}"] = faults.get(f"limits.{key}") or sandbox.limit_fault(profile, key, value)
        observed = values.keys() if profile.observes else only_alerting
        sandbox.record.controls = {
            sys.intern(rule): _shared_control(
                state="unavailable" if faults.get(rule) else "observed" if rule in observed else "enforced",
                limit=value,
                level=sandbox.levels.get(rule),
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
        "version": __version__,
        "opened_at": session.opened_at,
        "used": {name: _rounded(session.used.get(name)) for name in budgets.NAMES},
        "budgets": session.limits,
        "overrides": [override.model_dump() for override in session.overrides],
        "trip": session.trip
        and session.trip.model_dump(exclude={"grace", "by_edit"}) | {"terminate_at": session.grace_ends_at()},
        "signals": [firing.model_dump() for firing in session.signals],
    }


def _rounded(value: float | None) -> float | None:
    return value if value is None else int(value) if value == int(value) else round(value, 9)


def _as_dict(control: Control) -> dict[str, Any]:
    return {key: value for key in Control.__slots__ if (value := getattr(control, key)) is not None}


def _describe(record: SandboxRecord, state: str) -> dict[str, Any]:
    return {
        "id": record.id,
        "state": state,
        "runtime": record.runtime,
        "cgroup": str(record.cgroup),
        "links": [link.name for link in record.links],
        "addresses": [str(address) for address in addresses_of(record.links)],
        "controls": {rule: _as_dict(control) for rule, control in record.controls.items()},
        "limit_hits": record.limit_hits,
        "vmm": record.monitor and record.monitor.kind,
        "gpus": record.gpus,
        "pod": record.pod and f"{record.pod.namespace}/{record.pod.name}",
    }


def snapshot(enforcer: Enforcer, held: Held) -> dict[str, Any]:
    """A session with its controls as last read back."""
    enforcer.store.commit()
    released = [_describe(record, "exited") for record in enforcer.store.released_sandboxes(held.session.id)]
    live = [_describe(sandbox.record, sandbox.state) for sandbox in held.sandboxes.values()]
    credentials = [credential.shown() for credential in enforcer.store.credentials(held.session.id)]
    return summary(held.session) | {"sandboxes": released + live, "credentials": credentials}


async def inspect(enforcer: Enforcer, held: Held) -> None:
    """Read a session's controls back, and pause it if one can no longer be held."""
    if held.sandboxes:
        enforcer.evaluate(held)
    for sandbox in list(held.sandboxes.values()):
        await enforcer.network.look_for_bypass(sandbox)
        await read_controls(held, sandbox, enforcer.network)
    enforcer.pause_if_unenforceable(held)


async def full_status(enforcer: Enforcer, held: Held) -> dict[str, Any]:
    await inspect(enforcer, held)
    return snapshot(enforcer, held)
