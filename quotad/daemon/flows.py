"""Clearing the flows of addresses that have been given up, in batches, and before anyone else is given them."""

import asyncio
import time
from collections.abc import Iterable

from quotad.daemon.tasks import Shared, Worker, spawn
from quotad.kernel import conntrack
from quotad.policy.addresses import Address

# Each batch walks all the kernel's buckets, which takes about 10 ms of CPU however few the flows.
_REST_SECONDS = 0.25


class StaleFlows:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._stale: set[Address] = set()
        self._under_way: set[Address] = set()
        self._last_cleared = -_REST_SECONDS
        self.clear_all = Shared(self._clear)

    def add(self, addresses: Iterable[Address]) -> None:
        was_idle = not self._stale
        self._stale.update(addresses)
        if was_idle and self._stale:
            spawn(self._clear_soon())

    async def clear(self, addresses: Iterable[Address]) -> None:
        """Return once none of these has an old flow."""
        if any(address in self._stale or address in self._under_way for address in addresses):
            await self.clear_all()

    async def _clear_soon(self) -> None:
        await asyncio.sleep(self._last_cleared + _REST_SECONDS - time.monotonic())
        await self.clear_all()

    async def _clear(self) -> None:
        self._under_way, self._stale, self._last_cleared = self._stale, set(), time.monotonic()
        try:
            await self._worker(conntrack.forget_flows, self._under_way)
        finally:
            self._under_way = set()
