"""Budgets that are checked before each call, and how nodes share one.

Each node has a purse for a budget, and may reserve up to that purse's ceiling without asking anyone. The ceilings of
all nodes never add up to more than the budget. So a ceiling is lowered here before the ledger is told, and raised
here only once the ledger has it: a node that dies, or whose answer is lost, errs on the safe side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

ZERO = Decimal(0)
SHARE_LASTS = 60
"""An unused share is given back after this long. That of a node which is silent for as long counts as spent."""
_SHARE_OF_THE_REST = 16


class Key(NamedTuple):
    label: str
    """Empty for a session's own budget."""
    value: str
    period: str
    budget: str


@dataclass(frozen=True)
class Holding:
    """One node's row in the ledger."""

    spent: Decimal = ZERO
    reserved: Decimal = ZERO
    ceiling: Decimal = ZERO
    is_short: bool = False
    age: float = 0


@dataclass(frozen=True)
class Request:
    key: Key
    limit: Decimal | None
    holding: Holding
    needs: tuple[Decimal, ...]
    wants_share: bool
    remembers: float = math.inf
    """For how many seconds back the node is sure of what it spent."""


@dataclass(frozen=True)
class Grant:
    holding: Holding
    usable: Decimal
    """The ceiling, unless the budget was lowered below what is already reserved."""
    spent_elsewhere: Decimal
    reserved_elsewhere: Decimal
    others_are_short: bool


def grant(request: Request, recorded: Holding, others: Sequence[Holding]) -> Grant:
    """Call with the budget's rows locked."""
    asked, live = request.holding, [each for each in others if each.age < SHARE_LASTS]
    # A power cut makes a node forget its last calls. One that stops properly has given its share back.
    forgotten = recorded.ceiling - asked.reserved if recorded.age > request.remembers else ZERO
    spent = max(asked.spent, recorded.spent, forgotten)
    committed, others_are_short = spent + asked.reserved, any(each.is_short for each in live)
    usable, is_short = ZERO, False
    if request.limit is not None:
        room, needed = request.limit - sum(each.ceiling for each in others), committed
        # Whole calls only, or each of several nodes could end up with half of the last one.
        for amount in request.needs:
            is_short = is_short or needed + amount > room
            needed += amount if needed + amount <= room else ZERO
        wants_share = request.wants_share and not (is_short or others_are_short)
        share = max(room - needed, ZERO) / _SHARE_OF_THE_REST if wants_share else ZERO
        usable = max(asked.ceiling, min(room, needed + round(share, 6)))
    return Grant(
        Holding(spent, asked.reserved, max(usable, committed), is_short),
        usable,
        sum((each.spent if each.age < SHARE_LASTS else each.ceiling for each in others), ZERO),
        sum((each.reserved for each in live), ZERO),
        others_are_short,
    )


@dataclass(eq=False, slots=True, weakref_slot=True)
class Purse:
    key: Key
    spent: Decimal = ZERO
    reserved: Decimal = ZERO
    ceiling: Decimal = ZERO
    limit: Decimal | None = None
    needs: list[Decimal] = field(default_factory=list)
    """Of the calls that wait for a higher ceiling."""
    used_at: float = -SHARE_LASTS
    last: Grant | None = None

    def set_limit(self, limit: Decimal | None) -> None:
        if limit != self.limit:
            self.limit, self.ceiling = limit, ZERO

    def has_room_for(self, amount: Decimal) -> bool:
        return self.limit is None or not amount or self.spent + self.reserved + amount <= self.ceiling

    def could_ever_fit(self, amount: Decimal) -> bool:
        """Once every call in flight has cost nothing."""
        return self.limit is None or self.total + amount <= self.limit

    def may_soon_fit(self, amount: Decimal) -> bool:
        """Once other nodes have given their shares back."""
        return self.could_ever_fit(self.in_flight + amount)

    @property
    def in_flight(self) -> Decimal:
        return self.reserved + (self.last.reserved_elsewhere if self.last else ZERO)

    @property
    def total(self) -> Decimal:
        """Spent on all nodes, as last heard."""
        return self.spent + (self.last.spent_elsewhere if self.last else ZERO)

    @property
    def has_share(self) -> bool:
        return bool(self.last and self.last.holding.ceiling > self.last.holding.spent)

    @property
    def has_news(self) -> bool:
        told = self.last and self.last.holding
        return (
            not told or bool(self.needs) or told.is_short or (told.spent, told.reserved) != (self.spent, self.reserved)
        )

    def is_idle(self, now: float) -> bool:
        return now - self.used_at >= SHARE_LASTS and not self.needs

    def request(self, now: float, uptime: float = math.inf) -> Request:
        is_contested = self.last and (self.last.others_are_short or self.last.holding.is_short)
        if self.is_idle(now) or is_contested:
            self.ceiling = min(self.ceiling, self.spent + self.reserved)
        holding = Holding(self.spent, self.reserved, self.ceiling)
        remembers = math.inf if self.last else uptime
        return Request(self.key, self.limit, holding, tuple(self.needs), not self.is_idle(now), remembers)

    def take(self, request: Request, granted: Grant) -> None:
        self.spent += granted.holding.spent - request.holding.spent
        self.last = granted
        if request.limit == self.limit and self.limit is not None:
            self.ceiling = granted.usable
