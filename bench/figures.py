"""A measurement beside its target."""

import operator
import statistics
import time
from dataclasses import dataclass

_COMPARE = {"<=": operator.le, ">=": operator.ge}


@dataclass(frozen=True)
class Figure:
    measure: str
    value: float
    unit: str
    target: str = ""
    """Such as `<= 10`. Empty for a figure that only gives context."""
    beside: str = ""

    @property
    def missed(self):
        sign, _, bound = self.target.partition(" ")
        return bool(self.target) and not _COMPARE[sign](self.value, float(bound))

    def __str__(self):
        verdict = "MISS" if self.missed else "ok" if self.target else ""
        return f"{verdict:5}{self.measure:62}{self.value:9.2f} {self.unit:6}{self.target:9}{self.beside}".rstrip()


def milliseconds(work):
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[98]


def medians(rounds, *measures):
    """Take the measures in turn, so that a slow spell of the machine falls on all of them."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]
