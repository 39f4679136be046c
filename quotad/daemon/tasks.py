"""Work that runs beside the enforcer's loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from quotad.daemon import logs

# The loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn[Result](work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Start work that nobody may wait for. A failure is logged."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logs.write(logging.ERROR, "task_failed", error=error)


async def every(seconds: float, work: Callable[[], Awaitable[object]]) -> None:
    """Repeat work for ever. One failed round does not end the rest."""
    while True:
        await asyncio.sleep(seconds)
        await asyncio.wait([spawn(_call(work))])


async def _call(work: Callable[[], Awaitable[object]]) -> None:
    await work()


class Shared[Result]:
    """Work of which one run serves everyone who asked before it began."""

    def __init__(self, work: Callable[[], Awaitable[Result]]) -> None:
        self._work = work
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[Result] | None = None

    async def _run(self) -> Result:
        async with self._turn:
            self._next = None
            return await self._work()

    async def __call__(self) -> Result:
        if self._next is None:
            # Not `spawn`: a failure is for those who asked to deal with.
            _running.add(task := asyncio.create_task(self._run()))
            task.add_done_callback(_running.discard)
            self._next = task
        return await asyncio.shield(self._next)


class Worker:
    """One thread that makes blocking calls in the order in which they were asked for."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    def __call__[**Arguments, Result](
        self, call: Callable[Arguments, Result], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._executor.submit(call, *arguments, **keywords))
