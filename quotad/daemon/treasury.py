"""This node's purses: reserving from them, keeping them through a crash, and exchanging shares with the ledger."""

import asyncio
import json
import math
import sqlite3
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import batched
from typing import Any

from quotad.core.purses import SHARE_LASTS, ZERO, Key, Purse
from quotad.daemon.tasks import Shared, Worker
from quotad.outbound.retrying import Unavailable
from quotad.store.database import Store
from quotad.store.journal import Journal
from quotad.store.ledger import Ledger

Amounts = Mapping[str, Decimal]
"""By budget."""

_AT_ONCE = 200
_SHARES_WAITED_FOR = 3
_REST_AFTER_FAILURE = 0.5
_OTHERS_RETURN_WITHIN = 10


@dataclass(slots=True)
class Reservation:
    purses: Sequence[Purse]
    amounts: Amounts

    def entry(self, call: str) -> list[Any]:
        return [call, self.amounts, [tuple(purse.key) for purse in self.purses]]


class Treasury:
    def __init__(self, store: Store, ledger: Ledger, worker: Worker) -> None:
        self.ledger = ledger
        self.worker = worker
        """The only thread that touches the ledger."""
        self.open: dict[str, Reservation] = {}
        self.exchange = Shared(self._exchange)
        self._store = store
        self._purses = {key: Purse(key, spent) for key, spent in store.unshared_purses().items()}
        self._unsaved: set[Purse] = set()
        self._failed_at = -_REST_AFTER_FAILURE
        self._failing_since = math.inf
        self._in_doubt_until = -math.inf
        self._journal = Journal(store.path.parent, int(store.meta("journal") or 0))
        self._has_written = True
        for call, amounts, *keys in self._journal.replay():
            amounts = {name: Decimal(amount) for name, amount in amounts.items()}
            if keys and call not in self.open:
                self._reserve(call, Reservation([self.purse(Key(*key)) for key in keys[0]], amounts))
            elif not keys:
                self._settle(call, amounts)

    def purse(self, key: Key) -> Purse:
        if key not in self._purses:
            self._purses[key] = Purse(key, self._store.spent(key))
        return self._purses[key]

    def spent(self, key: Key) -> Decimal:
        return self._purses[key].spent if key in self._purses else self._store.spent(key)

    def reserve(self, call: str, purses: Sequence[Purse], amounts: Amounts) -> None:
        """It is written down before it counts. Raises OSError if it cannot be."""
        reservation = Reservation(purses, amounts)
        self._journal.append(reservation.entry(call))
        self._reserve(call, reservation)

    def _reserve(self, call: str, reservation: Reservation) -> None:
        self.open[call], now, self._has_written = reservation, time.monotonic(), True
        for purse in reservation.purses:
            purse.reserved += reservation.amounts.get(purse.key.budget, ZERO)
            purse.used_at = now

    def settle(self, call: str, amounts: Amounts) -> Reservation | None:
        """A budget that is left out is charged what was reserved. None if the call was settled already."""
        # If this is lost, the next daemon charges the whole reservation.
        with suppress(OSError):
            if call in self.open:
                self._journal.append([call, amounts])
        return self._settle(call, amounts)

    def _settle(self, call: str, amounts: Amounts) -> Reservation | None:
        if reservation := self.open.pop(call, None):
            for purse in reservation.purses:
                reserved = reservation.amounts.get(purse.key.budget, ZERO)
                purse.reserved -= reserved
                purse.spent += amounts.get(purse.key.budget, reserved)
            self._unsaved.update(reservation.purses)
        return reservation

    async def make_room(self, needs: Mapping[Purse, Decimal]) -> Purse | None:
        """Returns a purse that has no room, if one still has none. Raises Unavailable if the ledger cannot be asked."""
        deadline = time.monotonic() + _SHARES_WAITED_FOR
        needs = {purse: amount for purse, amount in needs.items() if amount}
        for purse, amount in needs.items():
            purse.needs.append(amount)
        try:
            while True:
                await self.exchange()
                short = [purse for purse, amount in needs.items() if not purse.has_room_for(amount)]
                for purse in sorted(short, key=lambda purse: purse.could_ever_fit(needs[purse])):
                    if not purse.may_soon_fit(needs[purse]) or time.monotonic() > deadline:
                        return purse
                if not short:
                    return None
                await asyncio.sleep(0.1 if self.ledger.database.is_fleet else 0)
        finally:
            for purse, amount in needs.items():
                purse.needs.remove(amount)

    async def _exchange(self) -> None:
        if (now := time.monotonic()) < self._failed_at + _REST_AFTER_FAILURE:
            raise Unavailable(self.ledger.database.failure or "the ledger cannot be used")
        # In a fleet, whoever has a share must keep looking for a node that is short.
        watches = self.ledger.database.is_fleet
        due = [
            purse
            for purse in self._purses.values()
            if purse.has_news or (purse.has_share and (watches or purse.is_idle(now)))
        ]
        for purses in batched(due, _AT_ONCE, strict=False):
            requests = [purse.request(now, time.clock_gettime(time.CLOCK_BOOTTIME)) for purse in purses]
            try:
                grants = await self.worker(self.ledger.exchange, requests)
            except Unavailable:
                self._failed_at, self._failing_since = time.monotonic(), min(self._failing_since, now)
                raise
            if now - self._failing_since > SHARE_LASTS / 2:
                self._in_doubt_until = now + _OTHERS_RETURN_WITHIN
            self._failing_since = math.inf
            for purse, request, granted in zip(purses, requests, grants, strict=True):
                purse.take(request, granted)

    @property
    def is_in_doubt(self) -> bool:
        """After a long outage every other node looks dead, and its share spent, until it too has reported."""
        return time.monotonic() < self._in_doubt_until

    async def give_back_shares(self) -> None:
        for purse in self._purses.values():
            purse.used_at = -math.inf
        await self.exchange()

    async def save(self, in_use: Collection[Purse]) -> None:
        """Fold the journal into the store, and let go of the purses that are done with."""
        now, store = time.monotonic(), self._store
        done = [
            purse
            for purse in self._purses.values()
            if purse.is_idle(now) and not (purse.has_news or purse.has_share or purse.reserved or purse in in_use)
        ]
        if not (self._has_written or self._unsaved or done):
            return
        try:
            self._journal.start_next([reservation.entry(call) for call, reservation in self.open.items()])
        except OSError:
            return
        for purse in {*self._unsaved, *done, *(purse for each in self.open.values() for purse in each.purses)}:
            store.save_purse(purse.key, purse.spent, is_shared=purse in done)
        for purse in done:
            del self._purses[purse.key]
        store.set_meta("journal", json.dumps(number := self._journal.number).encode())
        self._unsaved, self._has_written = set(), False
        if store.commit():
            with suppress(OSError, sqlite3.OperationalError):
                await asyncio.to_thread(store.checkpoint)
                await asyncio.to_thread(self._journal.delete_before, number)
