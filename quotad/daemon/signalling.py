"""Reading a session's signals, and arranging to be woken when one could start or end."""

import math
import time
from dataclasses import dataclass, field

from quotad.core import signals
from quotad.core.signals import Firing, Window
from quotad.daemon.held import Held
from quotad.daemon.sandbox import Sandbox
from quotad.kernel.activity import COUNTED
from quotad.policy.signals import Signal

# Saving totals reads every sandbox that uses CPU at least this often, so a long window needs no timer of its own.
_BUSY_ONES_READ_WITHIN = 8


@dataclass
class Review:
    started: list[Firing] = field(default_factory=list)
    ended: list[Firing] = field(default_factory=list)
    next_in: float | None = None


def review(held: Held) -> Review:
    session, now, found = held.session, time.monotonic(), Review()
    settings = session.effective.signals
    enabled = settings.enabled if session.posture.state != "closed" else {}
    fired = {(firing.sandbox, firing.rule): firing for firing in session.signals}
    session.signals, waits = [], []
    for sandbox in held.sandboxes.values():
        ring_at: dict[str, int] = {}
        totals = sandbox.totals()
        for rule, signal in enabled.items():
            if (total := totals.get(name := signal.watches)) is None:
                continue
            window = sandbox.windows.get(rule) or sandbox.windows.setdefault(rule, Window())
            level = signals.level(signal, window, now, total, sandbox.cores if name == "cpu_time" else None)
            sandbox.levels[rule] = level
            firing = fired.get((sandbox.id, rule))
            # A new threshold is judged afresh.
            firing = firing if firing and (firing.limit, firing.span) == (signal.above, signal.span) else None
            if signals.fires(signal, window, level, fired=firing is not None):
                session.signals.append(_keep_firing(firing, signal, rule, sandbox, level, found))
            elif name in COUNTED:
                mark = int(total) + math.ceil(signal.above * signals.STEP)
                ring_at[name] = min(mark, ring_at.get(name, mark))
                continue
            elif name not in sandbox.record.readings or signal.span * signals.STEP > _BUSY_ONES_READ_WITHIN:
                continue
            # Nothing rings for these: one that fires has no more to say, and a cgroup is only read.
            waits.append(signal.span * signals.STEP)
        if sandbox.activity:
            sandbox.activity.arm(ring_at, settings.port_scan.span)
    found.ended = [firing for firing in fired.values() if not any(firing is each for each in session.signals)]
    found.next_in = min(waits, default=None)
    return found


def _keep_firing(
    firing: Firing | None, signal: Signal, rule: str, sandbox: Sandbox, level: float, found: Review
) -> Firing:
    if firing is None:
        firing = Firing(
            rule=rule, sandbox=sandbox.id, since=time.time(), limit=signal.above, span=signal.span, used=level
        )
        found.started.append(firing)
    firing.used = max(firing.used, level)
    return firing


def start_afresh(held: Held) -> None:
    """What came before a resume does not count towards the next trip."""
    held.session.signals = []
    for sandbox in held.sandboxes.values():
        sandbox.windows.clear()
