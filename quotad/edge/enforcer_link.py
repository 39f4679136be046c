"""The edge's end of its connection to the enforcer: asking it things, and remembering what it may have missed."""

import asyncio
import itertools
import secrets
from collections import deque
from contextlib import suppress

from quotad.edge import protocol
from quotad.gateway.refusals import Refusal

_RESTART_WAITED_FOR = 30
_SETTLED_REMEMBERED = 10_000


class EnforcerLink:
    def __init__(self) -> None:
        self._writer: asyncio.StreamWriter | None = None
        self._connected = asyncio.Event()
        self._waiting: dict[str, asyncio.Future[protocol.Answer | None]] = {}
        self._in_flight: set[str] = set()
        # What was written to an enforcer that then died is lost, so the next one is told again.
        self._settled: deque[protocol.Settle] = deque(maxlen=_SETTLED_REMEMBERED)
        self._prefix, self._numbers = secrets.token_hex(6), itertools.count()

    def new_id(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"

    def connect(self, writer: asyncio.StreamWriter, ports: list[protocol.Ports]) -> None:
        self._writer = writer
        in_flight, settled = list(self._in_flight), list(self._settled)
        self.send(protocol.Listening(version=protocol.VERSION, ports=ports, in_flight=in_flight, settled=settled))
        self._connected.set()

    def disconnect(self) -> None:
        self._writer = None
        self._connected.clear()
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result(None)

    def send(self, message: protocol.Message) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(message.line())

    def take(self, answer: protocol.Answer) -> None:
        if (waiting := self._waiting.get(answer.id)) and not waiting.done():
            waiting.set_result(answer)
        elif answer.usd is not None:
            self.settle(protocol.Settle(id=answer.id, outcome="unsent"))

    async def ask(self, question: protocol.Question) -> protocol.Answer | None:
        """None if the enforcer went away before it answered. Raises Refusal."""
        if not self._connected.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connected.wait(), _RESTART_WAITED_FOR)
            if not self._connected.is_set():
                raise Refusal("unavailable", "the daemon is not running, so nothing can be allowed")
        self._waiting[question.id] = asyncio.get_running_loop().create_future()
        try:
            self.send(question)
            answer = await self._waiting[question.id]
        finally:
            del self._waiting[question.id]
        if answer and answer.refusal:
            raise Refusal(answer.refusal, answer.message)
        return answer

    async def reserve(self, question: protocol.Reserve) -> protocol.Answer:
        """Whoever is given an answer must settle it."""
        while (answer := await self.ask(question)) is None:
            self.settle(protocol.Settle(id=question.id, outcome="unsent"))
            question = question.model_copy(update={"id": self.new_id()})
        self._in_flight.add(answer.id)
        return answer

    def settle(self, told: protocol.Settle) -> None:
        self._in_flight.discard(told.id)
        self._settled.append(told)
        self.send(told)
