"""When a budget is spent, and how long the enforcer may sleep before it could be."""

from collections.abc import Mapping
from dataclasses import dataclass

from quotad.policy.schema import Budgets

NAMES = tuple(Budgets.model_fields)
# The kernel stops these before they are passed, and rings. The others are deadlines.
KERNEL_COUNTED = ("network_sent", "network_received", "connections")
# These are checked before each call, which is refused if it does not fit.
CHECKED_FIRST = ("api_calls", "api_usd", "tool_calls")

SHORTEST_SLEEP = 0.001


@dataclass(frozen=True)
class Breach:
    rule: str
    limit: float | None = None
    used: float | None = None
    cause: str | None = None


def limits_of(budgets: Budgets) -> dict[str, float]:
    limits = {name: limit for name in NAMES if (limit := getattr(budgets, name)) is not None}
    return limits | ({"api_usd": float(limits["api_usd"])} if "api_usd" in limits else {})


def breaches(limits: Mapping[str, float], used: Mapping[str, float], stopped_at: Mapping[str, float]) -> list[Breach]:
    """The budgets that are spent.

    The packet or the call that would pass its budget is refused, so that total stays short of it.
    `stopped_at` has the limit at which that happened, and the budget is spent until it is raised.
    """

    def spent(name: str, limit: float) -> bool:
        if name in KERNEL_COUNTED or name in CHECKED_FIRST:
            return round(used.get(name, 0), 9) > limit or limit <= stopped_at.get(name, -1)
        return used.get(name, 0) >= limit

    return [Breach(f"budgets.{name}", limit, used.get(name, 0)) for name, limit in limits.items() if spent(name, limit)]


def safe_sleep(marks: Mapping[str, float], used: Mapping[str, float], top_rates: Mapping[str, float]) -> float | None:
    """Seconds before any total could reach its mark, growing at its top rate. None if none can."""
    waits = [
        (mark - used.get(name, 0)) / top_rates[name]
        for name, mark in marks.items()
        if top_rates.get(name) and used.get(name, 0) < mark
    ]
    return max(min(waits), SHORTEST_SLEEP) if waits else None
