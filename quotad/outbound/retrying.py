"""Trying until an outside system has taken a message."""

import asyncio
import heapq
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import tenacity

# The cause may be quotad's own token, whose file an operator can replace.
RETRY_REJECTED_AFTER = 60
_LONGEST_WAIT = 60
_LONGEST_RETRY_AFTER = 3600


class Undelivered(Exception):
    """Its text is shown and stored, so it never has a URL, a secret or anything that the other side said."""


class Unavailable(Undelivered):
    """Worth another try."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Rejected(Undelivered):
    """The same request would fail again, until someone mends something; or, if `for_good`, for ever."""

    def __init__(self, cause: str, for_good: bool = False) -> None:
        super().__init__(cause)
        self.for_good = for_good


class _Turns:
    """A semaphore that lets the most urgent waiter in first, and equally urgent ones in the order they came."""

    def __init__(self, width: int) -> None:
        self._free = width
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._order = itertools.count()

    @asynccontextmanager
    async def take(self, urgency: int) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (-urgency, next(self._order), turn))
        self._hand_out()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._free += 1
                self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            *_, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._free -= 1
                turn.set_result(None)


class Lane:
    """The way to one outside system. Each has its own, so a dead one holds up no other.

    A message backs off by itself, so one that keeps failing delays no other. Retry-After holds back them all.
    """

    def __init__(self, width: int = 8, gap: float = 0) -> None:
        self.failure: str | None = None
        self._turns = _Turns(width)
        self._gap = gap
        self._closed_until = 0.0

    async def once[Result](self, attempt: Callable[[], Awaitable[Result]], urgency: int = 0) -> Result:
        async with self._turns.take(urgency):
            while (wait := self._closed_until - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            pause = self._gap
            try:
                result = await attempt()
            except Undelivered as error:
                self.failure = str(error)
                pause = max(pause, min(getattr(error, "retry_after", 0), _LONGEST_RETRY_AFTER))
                raise
            finally:
                self._closed_until = max(self._closed_until, time.monotonic() + pause)
        self.failure = None
        return result

    async def until_taken[Result](self, attempt: Callable[[], Awaitable[Result]], urgency: int = 0) -> Result:
        """Raises only Rejected."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            wait=tenacity.wait_exponential(multiplier=0.25, max=_LONGEST_WAIT) + tenacity.wait_random(0, 0.25),
        )
        return await retrying(self.once, attempt, urgency)
