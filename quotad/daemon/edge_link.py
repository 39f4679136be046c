"""The enforcer's end of its connection to the edge."""

import asyncio
import logging
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quotad.daemon import logs
from quotad.daemon.settings import Settings
from quotad.edge import protocol
from quotad.errors import Refused
from quotad.kernel.ruleset import EdgeEndpoint
from quotad.policy.addresses import Address
from quotad.policy.schema import Profile
from quotad.syscalls import peer_credentials

_READ_AT_ONCE = 4
_PATIENCE = 1.0
_MAX_UNREAD = 64 << 20


class EdgeLink:
    def __init__(self, settings: Settings, addresses: Sequence[Address]) -> None:
        self.addresses = addresses
        self.ready = asyncio.Event()
        self.reports: deque[protocol.Report] = deque(maxlen=1000)
        self._settings = settings
        self._writer: asyncio.StreamWriter | None = None
        self._sandboxes: dict[str, tuple[str, bytes]] = {}
        """For each, its policy's digest and what the edge was last told."""
        self._policies: dict[str, Profile] = {}
        self._users: Counter[str] = Counter()
        self._asked: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._upstreams = protocol.PutUpstreams()
        self._handlers: dict[type[protocol.Message], Callable[[Any], None]] = {protocol.Report: self._take_report}

    def handle[Told: protocol.Message](self, kind: type[Told], handler: Callable[[Told], None]) -> None:
        self._handlers[kind] = handler

    def set_upstreams(self, message: protocol.PutUpstreams) -> None:
        if message != self._upstreams:
            self._upstreams = message
            self.send(message)

    @property
    def connection(self) -> object:
        """Differs whenever the edge has connected anew."""
        return self._writer

    @property
    def connected(self) -> bool:
        return self.ready.is_set()

    def send(self, message: protocol.Message) -> None:
        self._write(message.line())

    def _write(self, line: bytes) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(line)
            if self._writer.transport.get_write_buffer_size() > _MAX_UNREAD:
                self._writer.transport.abort()

    def _send_policy(self, digest: str) -> None:
        if profile := self._policies.get(digest):
            self.send(
                protocol.PutPolicy(
                    digest=digest, network=profile.network.as_written(), tools=profile.tools.as_written()
                )
            )
        else:
            self.send(protocol.PutPolicy(digest=digest, network=None))

    def put(self, sandbox_id: str, addresses: list[Address], profile: Profile, stopped: bool) -> None:
        digest = sys.intern(profile.network.digest + profile.tools.digest)
        line = protocol.PutSandbox(
            id=sandbox_id,
            addresses=addresses,
            policy=digest,
            observes=profile.observes,
            stopped=stopped,
            upstreams=profile.gateway.upstreams,
            polling_tools=profile.signals.loop.polling_tools,
        ).line()
        previous = self._sandboxes.get(sandbox_id)
        if (digest, line) == previous:
            return
        self._users[digest] += 1
        if digest not in self._policies:
            self._policies[digest] = profile
            self._send_policy(digest)
        self._sandboxes[sandbox_id] = digest, line
        self._write(line)
        if previous:
            self._drop_user(previous[0])

    def remove(self, sandbox_id: str) -> None:
        if previous := self._sandboxes.pop(sandbox_id, None):
            self.send(protocol.RemoveSandbox(id=sandbox_id))
            self._drop_user(previous[0])

    def _drop_user(self, digest: str) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest], self._policies[digest]
            self._send_policy(digest)

    async def catch_up(self) -> None:
        """Wait until the edge has taken in all that it was told, and its report is in `reports`."""
        # An edge that hangs costs one wait, not one for each attach.
        if not self._writer or (self._asked and time.monotonic() - self._asked[0][0] > _PATIENCE):
            return
        answered = asyncio.get_running_loop().create_future()
        self._asked.append((time.monotonic(), answered))
        self.send(protocol.AskForReport())
        await asyncio.wait([answered], timeout=_PATIENCE)

    async def listen(self, on_change: Callable[[list[EdgeEndpoint]], Awaitable[None]]) -> asyncio.Server:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            _, uid = peer_credentials(writer.get_extra_info("socket"))
            if uid not in (0, self._settings.edge_uid) or self._writer:
                writer.close()
                return
            self._writer = writer
            try:
                with suppress(ConnectionError, ValueError, IndexError, Refused):
                    await on_change(await self._greet(reader))
                    self.ready.set()
                    await self._read(reader)
            finally:
                self.ready.clear()
                self._writer = None
                self._asked.clear()
                writer.close()
            await on_change([])

        path = protocol.socket_path(str(self._settings.socket))
        server = await asyncio.start_unix_server(serve, path, limit=protocol.MAX_LINE)
        Path(path).chmod(0o600)
        os.chown(path, self._settings.edge_uid, -1)
        return server

    async def _greet(self, reader: asyncio.StreamReader) -> list[EdgeEndpoint]:
        self.send(
            protocol.Welcome(
                version=protocol.VERSION,
                listen=list(self.addresses),
                resolvers=self._settings.resolvers,
                extra_metadata=self._settings.extra_metadata_addresses,
                sandboxes=list(self._sandboxes),
                cluster_domain=self._settings.kubernetes and self._settings.kubernetes.cluster_domain,
            )
        )
        self.send(self._upstreams)
        for digest in self._policies:
            self._send_policy(digest)
        for _, line in self._sandboxes.values():
            self._write(line)
        protocol.check_version(greeting := await reader.readline())
        listening = protocol.Listening.model_validate_json(greeting)
        self._handlers[protocol.Listening](listening)
        return [EdgeEndpoint(address, *ports) for address, ports in zip(self.addresses, listening.ports, strict=True)]

    async def _read(self, reader: asyncio.StreamReader) -> None:
        count = 0
        while (line := await reader.readline()).endswith(b"\n"):
            try:
                message = protocol.FROM_EDGE.validate_json(line)
            except ValidationError:
                # Hanging up would stop every sandbox's names.
                logs.write(logging.ERROR, "edge_message_unreadable")
            else:
                self._handlers[type(message)](message)
            # However many calls are waiting, a trip waits for only a few.
            if not (count := (count + 1) % _READ_AT_ONCE):
                await asyncio.sleep(0)

    def _take_report(self, report: protocol.Report) -> None:
        self.reports += [report] if report.denials or report.resolved else []
        self._asked.popleft()[1].set_result(None)
