"""The loop that joins the core to the kernel: measure, judge, trip, and sleep until something is due.

`evaluate` and `move` never wait, so nothing can come between a breach and its containment. Whatever does
wait (rules, links, systemd) runs under `changing`, one change at a time.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from quotad.core import budgets
from quotad.core.breaker import Input
from quotad.core.budgets import Breach
from quotad.core.session import Session
from quotad.core.signals import Firing
from quotad.daemon import signalling
from quotad.daemon.audit import Audit
from quotad.daemon.held import Held
from quotad.daemon.network import Network
from quotad.daemon.sandbox import Sandbox, boot_id
from quotad.daemon.space import Space
from quotad.daemon.tasks import spawn
from quotad.daemon.tripping import Tripping
from quotad.errors import NotFound, Refused
from quotad.kernel import limits
from quotad.policy.loading import LoadedPolicy
from quotad.store.database import Store

# How fast dirty pages can pile up. It only sets how often `disk_written` is read.
_TOP_WRITE_RATE = 4 << 30
# A runtime may remove a cgroup the moment it empties, and what was used since the last reading goes with it.
_LONGEST_SLEEP_WHILE_BUSY = 0.25
# A sandbox that idles just short of a budget is read less and less often, down to this.
_LONGEST_BACK_OFF = 0.02
_CLOCKS = ("wall_time", "gpu_time")


class Enforcer:
    def __init__(self, policy: LoadedPolicy, store: Store, network: Network, audit: Audit, tripping: Tripping) -> None:
        self.policy = policy
        self.store = store
        self.network = network
        self.index = network.index
        self.audit = audit
        self.held: dict[str, Held] = {}
        self.changing = asyncio.Lock()
        self.space = Space()
        self.check_may_resume: Callable[[Held], None] = lambda held: None
        self.tripping = tripping
        self.move = tripping.move
        tripping.line_of = self._line_of
        self._by_account: dict[int, Held] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(network.meter.bells.descriptor, self._answer_bells)

    def _answer_bells(self) -> None:
        for index, rang_at in self.network.meter.bells.drain().items():
            if held := self._by_account.get(index):
                self.evaluate(held, since=rang_at)

    def evaluate(self, held: Held, *, edited: bool = False, since: float | None = None) -> None:
        """Bring a session's totals up to date, act on them, and set its next wake-up."""
        session = held.session
        busy = held.measure()
        # The end of an exception is an edit too: it pauses a session, and destroys nothing.
        if self._expire_overrides(session):
            edited = True
            spawn(self.reconfigure_later(held))
        profile = session.effective
        if profile.observes:
            for breach in session.take_observations():
                self.audit.record("would_trip", session, **vars(breach), action=profile.breaker.action)
        elif held.account:
            for breach in session.breaches():
                self.move(held, Input.EDIT if edited else Input(f"breach_{profile.breaker.action}"), breach, since)
        if (grace_ends := session.grace_ends_at()) and grace_ends <= time.time():
            self.move(held, Input.GRACE_OVER, reason="breaker.terminate_after")
        for warning in session.take_warnings():
            self.audit.record("warning", session, **vars(warning))
        self._arm_kernel(held)
        self._set_timer(held, busy, self._follow_signals(held, edited, since))

    def _follow_signals(self, held: Held, edited: bool, since: float | None) -> float | None:
        """Returns how soon they must be read again."""
        session, profile, review = held.session, held.session.effective, signalling.review(held)
        for firing in session.signals:
            action = profile.signals.enabled[firing.rule].action
            breach = Breach(firing.rule, firing.limit, firing.used, firing.describe())
            if action and not profile.observes:
                self.move(held, Input.EDIT if edited else Input(f"breach_{action}"), breach, since)
            elif action and firing in review.started:
                self.audit.record("would_trip", session, **vars(breach), action=action)
        for firing in review.ended:
            self._record_end(held, firing)
        for firing in review.started:
            self.tripping.note_signal(held, firing)
        return review.next_in

    def end_signals_of(self, held: Held, sandbox: Sandbox) -> None:
        for firing in [firing for firing in held.session.signals if firing.sandbox == sandbox.id]:
            held.session.signals.remove(firing)
            self._record_end(held, firing)

    def _record_end(self, held: Held, firing: Firing) -> None:
        self.audit.record("signal_ended", held.session, rule=firing.rule, sandbox=firing.sandbox, used=firing.used)

    def _line_of(self, held: Held, rule: str) -> str | None:
        session = held.session
        if any(override.rule == rule for override in session.overrides):
            return "an override"
        line = self.policy.line_of(session.profile.name, *rule.split("."))
        in_file = line and "." in rule and session.policy_sha256 == self.policy.sha256
        return f"{self.policy.document.name}:{line}" if in_file else None

    def _arm_kernel(self, held: Held) -> None:
        session, profile = held.session, held.session.effective
        if held.account:
            marks = session.next_marks()
            if profile.observes:
                # One past the limit is the first total that an enforced session would have been stopped at.
                marks = {name: mark + 1 for name, mark in marks.items() if session.used.get(name, 0) <= mark}
                held.account.arm({}, marks, needs_lease=False)
            else:
                warnings = {name: mark for name, mark in marks.items() if mark < session.limits[name]}
                held.account.arm(session.limits, warnings, needs_lease=profile.on_daemon_loss == "cut")

    def _set_timer(self, held: Held, busy: bool, signals_due_in: float | None = None) -> None:
        session = held.session
        waits = [] if (appointment := session.next_appointment()) is None else [appointment - time.time()]
        waits += [signals_due_in] if signals_due_in else []
        if session.wall_counted_to is not None:
            held.idle_wakeups = 0 if busy else held.idle_wakeups + 1
            marks = session.next_marks()
            # Only the clocks advance by themselves. The others can stall just short of their marks.
            if wait := budgets.safe_sleep(marks, session.used, {"wall_time": 1, "gpu_time": session.gpus_running or 0}):
                waits.append(wait)
            if wait := budgets.safe_sleep(
                marks, session.used, {"cpu_time": limits.CORES, "disk_written": _TOP_WRITE_RATE}
            ):
                waits.append(max(wait, min(held.idle_wakeups // 8 * budgets.SHORTEST_SLEEP, _LONGEST_BACK_OFF)))
                waits += [_LONGEST_SLEEP_WHILE_BUSY] if busy else []
        if held.timer:
            held.timer.cancel()
        wanted = waits and held.sandboxes
        held.timer = (
            self._loop.call_later(max(min(waits), budgets.SHORTEST_SLEEP), self.evaluate, held) if wanted else None
        )

    def _expire_overrides(self, session: Session) -> bool:
        expired = session.expire_overrides(time.time())
        for override in expired:
            self.audit.record("override_expired", session, rule=override.rule, value=override.value)
        return bool(expired)

    async def reconfigure_later(self, held: Held) -> None:
        async with self.changing:
            await self.reconfigure([held])

    async def reconfigure(self, sessions: Iterable[Held]) -> None:
        """Put changed profiles in force. Hold `changing`."""
        sessions = [held for held in sessions if held.sandboxes]
        for held in sessions:
            for sandbox in held.sandboxes.values():
                sandbox.configure(held.session.effective, held.session.posture.hold)
            for sandbox in list(held.sandboxes.values()):
                await self.hold_space(held, sandbox)
            self.store.save_session(held.session)
            self.pause_if_unenforceable(held)
        await self.network.hold(sessions)
        for held in sessions:
            # If systemd then puts its own values back, that is repaired like any other drift.
            with suppress(OSError):
                await held.tell_systemd(self.network.janitor)

    async def hold_space(self, held: Held, sandbox: Sandbox) -> bool:
        """True if the workspace's quota had to be changed."""
        profile, workspace = held.session.effective, sandbox.record.workspace
        limit = None if profile.observes else profile.limits.disk_space
        if limit is None and not (workspace and workspace.project):
            return False
        fault, changed = await self.network.janitor(self.space.hold, sandbox.record, limit)
        sandbox.set_fault("limits.disk_space", fault)
        return changed

    def pause_if_unenforceable(self, held: Held) -> None:
        if obstacle := held.obstacle():
            self.move(held, Input.EDIT, Breach(obstacle[0], cause=obstacle[1]))

    def match_policy(self, held: Held) -> bool:
        """Give a session its profile under the current policy. True if that differs from the one it had."""
        session = held.session
        if session.policy_sha256 == self.policy.sha256 or session.posture.state == "closed" or session.is_canary:
            return False
        try:
            profile = self.policy.policy.select(session.labels, session.chosen_profile)
        except Refused as error:
            if held.sandboxes:
                self.audit.record("profile_kept", session, profile=session.profile.name, cause=str(error))
            return False
        if changed := profile.written != session.profile.written:
            held.measure()
        already_over = not session.effective.observes and not session.trip and session.breaches()
        session.set_profile(profile, self.policy.sha256)
        self.store.save_session(session)
        if changed:
            self.audit.record("profile_changed", session, profile=profile.name)
            self.evaluate(held, edited=not already_over)
        return changed

    async def apply_policy(self, policy: LoadedPolicy) -> None:
        async with self.changing:
            self.policy = policy
            await self.reconfigure([held for held in list(self.held.values()) if self.match_policy(held)])

    def sessions(self) -> list[Held]:
        """Those that have a sandbox, less the drill's."""
        return [held for held in self.held.values() if not held.session.is_canary]

    def find(self, session_id: str) -> Held | None:
        """A session from memory, or else from the store."""
        if session_id in self.held:
            return self.held[session_id]
        if (session := self.store.session(session_id)) is None:
            return None
        held = Held(session)
        self._expire_overrides(session)
        self.match_policy(held)
        return held

    def get(self, session_id: str) -> Held:
        if (held := self.find(session_id)) is None:
            raise NotFound(f"there is no session {session_id!r}; `quotad status --all` lists them")
        return held

    def keep(self, held: Held) -> None:
        """Keep a session in memory, with an account in the kernel."""
        if held.account is None:
            held.account = self.network.meter.open_account(held.session.id, held.session.used, held.session.elsewhere)
            self._by_account[held.account.index] = self.held[held.session.id] = held

    def forget_if_idle(self, held: Held) -> None:
        if held.account and not held.sandboxes:
            held.measure()
            del self._by_account[held.account.index], self.held[held.session.id]
            held.account.close()
            held.account = None
            self._set_timer(held, busy=False)

    def save_totals(self) -> None:
        """Save sessions whose CPU or network totals changed. Wall time is worked out again on a restart."""
        for held in list(filter(Held.has_stirred, self.held.values())):
            before = held.saved_usage
            busy = held.measure()
            held.saved_usage = {name: used for name, used in held.session.used.items() if name not in _CLOCKS}
            if busy:
                self.evaluate(held)
            if held.saved_usage != before:
                self.store.save_session(held.session)
        if self.held:
            self.store.save_last_seen(boot_id(), time.monotonic())
        self.store.commit()
