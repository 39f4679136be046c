"""The name check: learn which site a connection is for, dial that site, and relay without decrypting."""

import asyncio
import os
import socket
from collections.abc import Coroutine
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from dns.rdatatype import RdataType

from quotad.edge import tls_hello
from quotad.edge.http_requests import BadRequest, RequestChecker
from quotad.edge.protocol import EdgeRule
from quotad.edge.splicing import readable, receive, send, writable
from quotad.edge.tenants import Tenant, Tenants
from quotad.edge.upstream import Upstream
from quotad.policy.addresses import Address, family_of, parse_address

_SO_ORIGINAL_DST = 80
_CHUNK = 1 << 16
_OPENING_CHUNK = 1 << 12
_NAMING_SECONDS = 30
_DIAL_SECONDS = 5
_ADDRESSES_TRIED = 4
# Many sites share an address on these ports, so a connection there must say which one it wants.
_WEB_PORTS = (80, 443)
_FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%s"


class Denied(Exception):
    def __init__(self, rule: EdgeRule, host: str) -> None:
        super().__init__(rule, host)
        self.rule = rule
        self.host = host


def original_destination(client: socket.socket) -> tuple[Address, int]:
    is_ipv4 = client.family == socket.AF_INET
    raw = client.getsockopt(socket.SOL_IP if is_ipv4 else socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28)
    return ip_address(raw[4:8] if is_ipv4 else raw[8:24]), int.from_bytes(raw[2:4])


def may_name_a_site(opening: bytes) -> bool:
    """Whether a web server could take these bytes for the start of TLS or of HTTP/1."""
    line, is_whole, _ = opening.lstrip().partition(b"\n")
    is_binary = any(byte < 9 or 13 < byte < 32 for byte in line)
    return opening[0] == tls_hello.HANDSHAKE or b"HTTP/" in line.upper() or not (is_whole or is_binary)


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


async def _connect(address: Address, port: int) -> socket.socket:
    server = socket.socket(family_of(address), socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        tune(server)
        with suppress(BlockingIOError):
            server.connect((str(address), port))
        async with asyncio.timeout(_DIAL_SECONDS):
            await writable(server)
        if code := server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
    except BaseException:
        server.close()
        raise
    return server


async def _together(*halves: Coroutine[Any, Any, None], until: str = asyncio.FIRST_EXCEPTION) -> None:
    tasks = [asyncio.create_task(half) for half in halves]
    try:
        await asyncio.wait(tasks, return_when=until)
    finally:
        # Each must have stopped watching its sockets before those are closed.
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result


class Relay:
    """One connection from a sandbox."""

    def __init__(self, tenants: Tenants, upstream: Upstream, tenant: Tenant, client: socket.socket) -> None:
        self._node = tenants.node
        self._upstream = upstream
        self._tenant = tenant
        self._client = client
        self._dialled, self._port = original_destination(client)
        self._server: socket.socket | None = None
        self._refusal = b""
        """How to say no in the client's own protocol, while nothing has been relayed."""

    async def run(self) -> None:
        try:
            await self._relay()
        except (tls_hello.BadHello, BadRequest, Denied) as error:
            name = getattr(error, "name", None)
            denied = error if isinstance(error, Denied) else Denied("network.name_check", name or str(self._dialled))
            self._tenant.deny(denied.rule, denied.host, self._port, "tcp")
            if not self._refusal:
                raise ConnectionAbortedError from None
            await send(self._client, self._refusal)
        finally:
            if self._server:
                self._server.close()

    async def _relay(self) -> None:
        async with asyncio.timeout(_NAMING_SECONDS):
            if self._port not in _WEB_PORTS and await self._is_nameless_protocol():
                assert self._server
                name, checker, opening = None, None, b""
            else:
                name, checker, opening = await self._read_name()
        if name:
            self._allow(name)
            if self._server and not self._tenant.was_told(name, self._dialled):
                self._server.close()
                self._server = None
            self._server = self._server or await self._dial(name)
        self._refusal = b""
        assert self._server
        await send(self._server, opening)
        if checker and checker.wants_websocket and await self._server_switches():
            checker = None
        pipes = self._tenant.pipes
        outbound = self._forward_requests(checker) if checker else pipes.move_to_end(self._client, self._server)
        await _together(outbound, pipes.move_to_end(self._server, self._client))

    def _allow(self, name: str) -> None:
        if not self._tenant.allows(name, self._port):
            raise Denied("network.allow", name)
        task = asyncio.current_task()
        assert task
        self._tenant.connections[task] = (name, self._port)

    async def _is_nameless_protocol(self) -> bool:
        """SSH, PostgreSQL and the like name no site. They may reach an address that an allowed name resolved to."""
        allowed = [name for name in self._tenant.names_told_for(self._dialled) if self._tenant.allows(name, self._port)]
        if not allowed or self._node.is_private(self._dialled):
            return False
        self._allow(allowed[0])
        self._server = await _connect(self._dialled, self._port)
        await _together(readable(self._client), readable(self._server), until=asyncio.FIRST_COMPLETED)
        try:
            first = self._client.recv(_OPENING_CHUNK, socket.MSG_PEEK)
        except BlockingIOError:
            # The server spoke first, which no web server does.
            return True
        return not first or not may_name_a_site(first)

    async def _receive_more(self) -> bytes:
        if data := await receive(self._client, _OPENING_CHUNK):
            return data
        raise ConnectionAbortedError

    async def _read_name(self) -> tuple[str, RequestChecker | None, bytes]:
        """The site's name; the checker for later requests, if it is HTTP; and the bytes read so far."""
        data = await self._receive_more()
        if data[0] == tls_hello.HANDSHAKE:
            self._refusal = tls_hello.ACCESS_DENIED_ALERT
            reader, opening = tls_hello.HelloReader(), bytearray(data)
            while (name := await self._tenant.parse(reader.feed, data)) is None:
                data = await self._receive_more()
                opening += data
            return name, None, bytes(opening)
        explanation = b"quotad: this sandbox's network policy does not allow this request\n"
        self._refusal = _FORBIDDEN % (len(explanation), explanation)
        checker = RequestChecker()
        while not (passed := await self._tenant.parse(checker.feed, data)):
            data = await self._receive_more()
        assert checker.name
        return checker.name, checker, passed

    async def _dial(self, name: str) -> socket.socket:
        """Connect to an address that is known to be the name's, whatever the sandbox dialled."""
        tried = self._tenant.was_told(name, self._dialled) and not self._node.is_private(self._dialled)
        if tried:
            # The client thinks that it has connected, so it will not try the name's other addresses itself.
            with suppress(OSError):
                return await _connect(self._dialled, self._port)
        kinds = (RdataType.A, RdataType.AAAA) if self._dialled.version == 4 else (RdataType.AAAA, RdataType.A)
        private: list[Address] = []
        for kind in kinds:
            addresses = [parse_address(record.to_text()) for record in (await self._upstream.look_up(name, kind)).data]
            private += filter(self._node.is_private, addresses)
            public = [address for address in addresses if not self._node.is_private(address)]
            public = [address for address in public if not (tried and address == self._dialled)]
            for address in sorted(public, key=lambda address: address != self._dialled)[:_ADDRESSES_TRIED]:
                with suppress(OSError):
                    return await _connect(address, self._port)
        raise Denied("network.allow_private", str(private[0])) if private else ConnectionRefusedError

    async def _server_switches(self) -> bool:
        assert self._server
        status = b""
        async with asyncio.timeout(_NAMING_SECONDS):
            while len(status) < 12 and (data := await receive(self._server, 12 - len(status))):
                status += data
        await send(self._client, status)
        return status == b"HTTP/1.1 101"

    async def _forward_requests(self, checker: RequestChecker) -> None:
        assert self._server
        while data := await receive(self._client, _CHUNK):
            await send(self._server, await self._tenant.parse(checker.feed, data))
            await asyncio.sleep(0)
        self._server.shutdown(socket.SHUT_WR)
