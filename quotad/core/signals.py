"""Sliding windows over totals that only grow, and when a signal starts and ends."""

from dataclasses import dataclass, field

from pydantic import BaseModel

from quotad.core.evidence import Evidence
from quotad.policy.signals import Signal
from quotad.policy.units import describe, format_duration

# A total is read again once it has grown by this share of its threshold, which is how late a signal can start.
STEP = 1 / 16
# A signal ends below this share of its threshold, so that one which hovers at it does not flap.
_ENDS_BELOW = 0.5
_SAMPLES_PER_SPAN = 64


class Firing(BaseModel):
    rule: str
    sandbox: str
    since: float
    limit: float
    span: float
    used: float
    """The highest that it has been."""
    evidence: Evidence | None = None

    def describe(self) -> str:
        used, limit = describe(self.rule, self.used), describe(self.rule, self.limit)
        return f"{used} over {format_duration(self.span)}, against a threshold of {limit}"


@dataclass(slots=True)
class Window:
    _samples: list[tuple[float, float]] = field(default_factory=list)
    is_full: bool = False
    """Whether it has been watched for a whole span."""

    def growth(self, now: float, total: float, span: float) -> float:
        """Take a sample, and say how much the total has grown in the last span."""
        samples, start = self._samples, now - span
        if len(samples) > 1 and (samples[-2][1] == total or now - samples[-2][0] < span / _SAMPLES_PER_SPAN):
            samples.pop()
        samples.append((now, total))
        while len(samples) > 1 and samples[1][0] <= start:
            del samples[0]
        first_at, first = samples[0]
        self.is_full = first_at <= start
        if not self.is_full:
            return total - first
        second_at, second = samples[1]
        return total - first - (second - first) * (start - first_at) / (second_at - first_at)


def level(signal: Signal, window: Window, now: float, total: float, cores: float | None = None) -> float:
    """In the unit of the signal's `above`. With cores, the total is CPU time, and an average needs a whole span."""
    growth = window.growth(now, total, signal.span)
    if cores is None:
        return round(growth)
    return growth / signal.span / cores if window.is_full else 0


def fires(signal: Signal, window: Window, found: float, fired: bool) -> bool:
    """After a restart the window is empty, which says nothing about whether the signal is over."""
    if fired:
        return found >= signal.above * _ENDS_BELOW or not window.is_full
    return found > signal.above
