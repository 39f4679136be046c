"""Deciding before each call: is it a loop, and does it fit every budget that the session draws on."""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from weakref import WeakKeyDictionary

from quotad.core import budgets
from quotad.core.breaker import Input
from quotad.core.budgets import Breach
from quotad.core.loops import Fingerprint, Loops
from quotad.core.purses import ZERO, Key, Purse
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.daemon.sandbox import Sandbox
from quotad.daemon.treasury import Amounts, Treasury
from quotad.errors import Refused
from quotad.gateway.refusals import Refusal
from quotad.outbound.retrying import Unavailable
from quotad.policy.label_budgets import period_of
from quotad.policy.schema import Policy, Profile
from quotad.policy.units import describe

# A trip cuts the network, so the refusal that causes it is given this long to arrive.
_REFUSAL_ARRIVES_IN = 0.05
_DAY = 86400


@dataclass
class Order:
    call: str
    sandbox: str
    amounts: Amounts
    fingerprint: Fingerprint
    least_usd: Decimal | None = None
    """What it could do with, by asking for a shorter reply."""


@dataclass
class _Tab:
    """What one session draws on, under one policy on one day."""

    made_for: tuple[Profile, Policy, int]
    purses: list[Purse]
    checked: list[Purse]
    marks: dict[str, float]


@dataclass
class _Habits:
    tab: _Tab | None = None
    loops: Loops = field(default_factory=Loops)
    repeats: dict[Sandbox, int] = field(default_factory=dict)
    breach: Breach | None = None
    trips_before_breach: int = 0
    is_due: bool = False


def rule_of(key: Key) -> str:
    return f"label_budgets.{key.budget}" if key.label else f"budgets.{key.budget}"


def _name_of(key: Key) -> str:
    return f"{key.budget} of {key.label}={key.value} for {key.period}" if key.label else rule_of(key)


def _standing(purse: Purse) -> str:
    rule = rule_of(purse.key)
    return f"{_name_of(purse.key)} has {describe(rule, purse.total)} spent of {describe(rule, purse.limit or ZERO)}"


class Spending:
    def __init__(self, enforcer: Enforcer, treasury: Treasury) -> None:
        self._enforcer = enforcer
        self._treasury = treasury
        self._habits: WeakKeyDictionary[Held, _Habits] = WeakKeyDictionary()
        self._calls: dict[str, tuple[Held, Fingerprint]] = {}
        self._warned: WeakKeyDictionary[Purse, Decimal] = WeakKeyDictionary()

    def purses_in_use(self) -> set[Purse]:
        return {*habits.tab.purses for habits in self._habits.values() if habits.tab}

    def _limits_of(self, held: Held, now: float) -> dict[Key, Decimal | None]:
        session, profile = held.session, held.session.effective
        limits: dict[Key, Decimal | int | None] = {
            Key("", session.id, "", name): None if profile.observes else getattr(profile.budgets, name)
            for name in budgets.CHECKED_FIRST
        }
        for entry, value in self._enforcer.policy.policy.label_budgets_for(session.labels):
            for name in ("api_calls", "api_usd"):
                limits[Key(entry.label, value, period_of(entry.per, now), name)] = getattr(entry, name)
        return {key: None if limit is None else Decimal(limit) for key, limit in limits.items()}

    def _tab_of(self, held: Held, habits: _Habits) -> _Tab:
        profile, policy, now = held.session.effective, self._enforcer.policy.policy, time.time()
        tab, day = habits.tab, int(now // _DAY)
        if tab is None or tab.made_for[0] is not profile or tab.made_for[1] is not policy or tab.made_for[2] != day:
            purses = []
            for key, limit in self._limits_of(held, now).items():
                purses.append(self._treasury.purse(key))
                purses[-1].set_limit(limit)
            checked = [purse for purse in purses if purse.limit is not None and not profile.observes]
            tab = habits.tab = _Tab((profile, policy, day), purses, checked, held.session.next_marks())
        return tab

    def running(self, sandbox_id: str) -> Sandbox:
        if (sandbox := self._enforcer.index.by_id.get(sandbox_id)) is None or sandbox.held.session.posture.cut:
            raise Refusal("session_stopped", "the session is paused or has tripped")
        return sandbox

    def _check(self, order: Order) -> tuple[Held, _Habits, _Tab]:
        sandbox = self.running(order.sandbox)
        held = sandbox.held
        habits = self._habits.get(held) or self._habits.setdefault(held, _Habits())
        tab, profile = self._tab_of(held, habits), held.session.effective
        signal = profile.signals.loop
        if (
            signal.enabled
            and (repeats := habits.loops.repeats(order.fingerprint, time.monotonic(), signal.span)) > signal.above
        ):
            is_firing = sandbox in habits.repeats or any(each.rule == "signals.loop" for each in held.session.signals)
            habits.repeats[sandbox] = habits.repeats.get(sandbox, 0) + (1 if is_firing else repeats)
            self._judge_soon(held, habits)
            if not profile.observes:
                raise Refusal("loop_detected", f"this call was made {repeats - 1} times already; do something else")
        return held, habits, tab

    def admit_now(self, order: Order) -> bool:
        """False if the ledger must be asked first. Raises Refusal."""
        held, habits, tab = self._check(order)
        if not all(purse.has_room_for(order.amounts.get(purse.key.budget, ZERO)) for purse in tab.checked):
            return False
        try:
            self._treasury.reserve(
                order.call, [each for each in tab.purses if each.key.budget in order.amounts], order.amounts
            )
        except OSError as error:
            raise Refusal("unavailable", f"the call cannot be recorded: {error.strerror}") from None
        habits.loops.add(order.fingerprint, time.monotonic())
        self._calls[order.call] = held, order.fingerprint
        return True

    async def admit(self, order: Order) -> None:
        """Raises Refusal. It may lower the order's dollars, to no less than it can do with."""
        while not self.admit_now(order):
            held, habits, tab = self._check(order)
            needs = {
                purse: order.amounts[purse.key.budget] for purse in tab.checked if purse.key.budget in order.amounts
            }
            try:
                purse = await self._treasury.make_room(needs)
            except Unavailable as error:
                raise Refusal("unavailable", f"this node has used up its share of the budget, and {error}") from None
            if purse is None:
                continue
            assert purse.limit is not None
            least = (purse.key.budget == "api_usd" and order.least_usd) or needs[purse]
            if least <= (free := purse.limit - purse.total - purse.in_flight) < needs[purse]:
                order.amounts = {**order.amounts, "api_usd": free}
                continue
            if purse.could_ever_fit(least):
                raise Refusal("budget_in_use", f"{_standing(purse)}, and calls in flight have reserved the rest")
            if self._treasury.is_in_doubt:
                raise Refusal("unavailable", "the other nodes have yet to report, after an outage of the database")
            self._note_exhausted(held, habits, purse, needs[purse])
            needed = describe(rule_of(purse.key), needs[purse])
            raise Refusal("budget_exhausted", f"{_standing(purse)}, and this call could take {needed}")

    def _note_exhausted(self, held: Held, habits: _Habits, purse: Purse, needed: Decimal) -> None:
        assert purse.limit is not None
        session, key, rule = held.session, purse.key, rule_of(purse.key)
        cause = f"{_standing(purse).removeprefix(f'{rule} has ')}, and a call needed {describe(rule, needed)}"
        habits.breach = habits.breach or Breach(rule, float(purse.limit), float(purse.total), cause)
        habits.trips_before_breach = session.trips
        session.stopped_at[_name_of(key) if key.label else key.budget] = float(purse.limit)
        self._enforcer.store.save_session(session)
        self._enforcer.store.commit_soon()
        self._judge_soon(held, habits)

    def _judge_soon(self, held: Held, habits: _Habits) -> None:
        if not habits.is_due:
            habits.is_due = True
            asyncio.get_running_loop().call_later(_REFUSAL_ARRIVES_IN, self._judge, held, habits)

    def _judge(self, held: Held, habits: _Habits) -> None:
        enforcer, breach, repeats = self._enforcer, habits.breach, habits.repeats
        habits.is_due, habits.breach, habits.repeats = False, None, {}
        # It may have tripped, and even been resumed, in the meantime.
        if breach and held.session.trips == habits.trips_before_breach:
            enforcer.move(held, Input(f"breach_{held.session.effective.breaker.action}"), breach)
        # The reading before is what dates the repeats to now.
        enforcer.evaluate(held)
        for sandbox, count in repeats.items():
            sandbox.repeats += count
        enforcer.evaluate(held)
        if habits.tab:
            habits.tab.marks = held.session.next_marks()

    def settle(self, call: str, amounts: Amounts, failed: bool = False) -> Amounts:
        """Returns what was charged."""
        held, fingerprint = self._calls.pop(call, (None, Fingerprint()))
        if (reservation := self._treasury.settle(call, amounts)) is None:
            return {}
        habits = self._habits.get(held) if held else None
        if habits and failed:
            habits.loops.take_back(fingerprint)
        for purse in reservation.purses:
            if purse.key.label:
                self._warn_if_near(held, purse)
            elif session := held.session if held else self._enforcer.store.session(purse.key.value):
                name = purse.key.budget
                session.used[name] = float(purse.spent) + session.elsewhere.get(name, 0)
                if not (held and held.sandboxes and habits and habits.tab):
                    self._enforcer.store.save_session(session)
                elif session.used[name] >= habits.tab.marks.get(name, math.inf):
                    self._judge_soon(held, habits)
        return {**reservation.amounts, **amounts}

    def _warn_if_near(self, held: Held | None, purse: Purse) -> None:
        if not (held and purse.limit) or self._warned.get(purse) == purse.limit:
            return
        if purse.total >= float(purse.limit) * held.session.effective.breaker.warn_at:
            self._warned[purse] = purse.limit
            facts = Breach(rule_of(purse.key), float(purse.limit), float(purse.total), _standing(purse))
            self._enforcer.audit.record("warning", held.session, **vars(facts))

    def restore_totals(self, sessions: Mapping[str, Held]) -> None:
        """The journal may be ahead of the saved sessions."""
        for held in sessions.values():
            for name in budgets.CHECKED_FIRST:
                own = self._treasury.spent(Key("", held.session.id, "", name))
                held.session.used[name] = float(own) + held.session.elsewhere.get(name, 0)

    def check_may_resume(self, held: Held) -> None:
        for key, limit in self._limits_of(held, time.time()).items():
            if key.label and limit is not None and float(limit) <= held.session.stopped_at.get(_name_of(key), -1):
                raise Refused(f"{_name_of(key)} is exhausted; raise it under label_budgets in the policy first")
