"""On-call's hands: pause, resume, terminate, close, override and withdraw."""

import time
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, BaseModel, StringConstraints

from quotad.core import breaker
from quotad.core.breaker import Input
from quotad.core.overrides import LONGEST_TTL, Override, apply_overrides
from quotad.core.session import Step
from quotad.daemon.custody import Custody
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.errors import NotFound, Refused, Unenforceable
from quotad.kernel.cgroup import CgroupGone
from quotad.policy.base import AnyCase, Duration

_REVOCATIONS_WAITED_FOR = 10


def _check_ttl(seconds: float) -> float:
    if seconds > LONGEST_TTL:
        raise ValueError("an override lasts at most 30 days; for longer, change the policy")
    return seconds


class Order(BaseModel, extra="forbid"):
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]


_Rule = Annotated[str, AnyCase]
_Value = Annotated[str, StringConstraints(strip_whitespace=True, max_length=300)]


class WithdrawOrder(Order):
    rule: _Rule
    value: _Value | None = None


class OverrideOrder(Order):
    rule: _Rule
    value: _Value
    ttl: Annotated[Duration, AfterValidator(_check_ttl)]


async def _check_may_resume(enforcer: Enforcer, held: Held) -> None:
    session = held.session
    seen = (session.position, session.trips)
    breaker.move(session.position, Input.RESUME)
    enforcer.check_may_resume(held)
    for sandbox in list(held.sandboxes.values()):
        await enforcer.network.look_for_bypass(sandbox)
        sandbox.configure(session.effective, session.posture.hold)
    # A session that ran on meanwhile would have its old credentials, and could lose new ones to a late revocation.
    for credential in await enforcer.tripping.revoker.wait_for(session.id, _REVOCATIONS_WAITED_FOR):
        raise Refused(
            f"{credential.name} at {credential.issuer} is still being revoked ({credential.detail}); try again, or "
            f"revoke it by hand and run: quotad credentials forget {session.id} {credential.id} --reason TEXT"
        )
    if (session.position, session.trips) != seen:
        raise Refused(f"session {session.id} changed meanwhile; see `quotad explain {session.id}`")
    # Loosening must be on record. Tightening goes ahead even on a full disk.
    enforcer.store.save_session(session)
    enforcer.store.commit_or_refuse()
    if obstacle := held.obstacle():
        raise Unenforceable(*obstacle)


async def carry_out(
    enforcer: Enforcer, custody: Custody, held: Held, given: Input, order: Order, by: str
) -> list[Step]:
    if given is Input.RESUME:
        await _check_may_resume(enforcer, held)
    started = time.monotonic()
    held.measure()
    enforcer.move(held, given, by=by, reason=order.reason)
    enforcer.evaluate(held)
    assert held.containing
    steps = await held.containing
    for sandbox in list(held.sandboxes.values()):
        if not sandbox.releasing:
            custody.release_if_over(sandbox)
        if sandbox.releasing:
            await sandbox.releasing
    if not enforcer.store.commit(insist=True) and enforcer.store.has_unstored_stop:
        detail = f"{enforcer.store.failure}; mend that before the daemon restarts, or it may forget this"
        steps = [*steps, Step(step="store", result="failed", detail=detail, seconds=time.monotonic() - started)]
    return steps


async def _check_enforceable(enforcer: Enforcer, held: Held, added: Override) -> None:
    """Or it would pause a healthy session."""
    profile = apply_overrides(held.session.effective, [added])
    for sandbox in [] if profile.observes else list(held.sandboxes.values()):
        if added.rule == "limits.disk_space":
            # Only trying tells. The present quota is put back, as the override may yet be refused.
            cause, _ = await enforcer.network.janitor(enforcer.space.hold, sandbox.record, profile.limits.disk_space)
            await enforcer.hold_space(held, sandbox)
        else:
            with suppress(CgroupGone, OSError):
                sandbox.prepare(profile)
            cause = sandbox.obstacles(profile).get(added.rule)
        if cause:
            raise Unenforceable(added.rule, cause)


async def override(enforcer: Enforcer, session_id: str, order: OverrideOrder, by: str) -> Held:
    async with enforcer.changing:
        held = enforcer.get(session_id)
        session = held.session
        if session.posture.state == "closed":
            raise Refused(f"session {session.id} is closed, so an override would change nothing")
        enforcer.store.save_session(session)
        enforcer.store.commit_or_refuse()
        enforcer.evaluate(held)
        added = Override(
            rule=order.rule, value=order.value, reason=order.reason, by=by, expires_at=time.time() + order.ttl
        )
        await _check_enforceable(enforcer, held, added)
        session.add_override(added)
        enforcer.audit.record("override", session, **added.model_dump())
        enforcer.evaluate(held, edited=True)
        await enforcer.reconfigure([held])
        return held


async def withdraw(enforcer: Enforcer, session_id: str, order: WithdrawOrder, by: str) -> Held:
    """End a rule's overrides now, as if they had expired."""
    async with enforcer.changing:
        held = enforcer.get(session_id)
        session = held.session
        ended = [each for each in session.overrides if each.rule == order.rule and order.value in (None, each.value)]
        if not ended:
            raise NotFound(f"session {session.id} has no override like that; `quotad status {session.id}` lists them")
        # Withdrawing one can loosen a limit, and loosening must be on record.
        enforcer.store.save_session(session)
        enforcer.store.commit_or_refuse()
        enforcer.evaluate(held)
        session.set_overrides([each for each in session.overrides if each not in ended])
        for each in ended:
            facts = {"rule": each.rule, "value": each.value, "by": by, "reason": order.reason}
            enforcer.audit.record("override_withdrawn", session, **facts)
        enforcer.evaluate(held, edited=True)
        await enforcer.reconfigure([held])
        return held
