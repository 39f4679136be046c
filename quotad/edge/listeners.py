"""The sockets that the firewall sends sandboxes' DNS and name-checked connections to."""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress

from quotad.edge.answers import MAX_QUESTION, Answers
from quotad.edge.front import Front
from quotad.edge.protocol import Ports
from quotad.edge.relay import Relay, tune
from quotad.edge.splicing import receive, send
from quotad.edge.tenants import MAX_CONNECTIONS, Tenant, Tenants
from quotad.edge.upstream import Upstream
from quotad.policy.addresses import Address, family_of, parse_address

_IP_FREEBIND = 15
_IDLE_DNS_SECONDS = 10
_BATCH = 64
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

Serve = Callable[[Tenant, socket.socket], Awaitable[None]]


def _bind(address: Address, kind: int) -> socket.socket:
    bound = socket.socket(family_of(address), kind | socket.SOCK_NONBLOCK)
    # The address is a local route, which IPv6 does not count as one of the node's.
    bound.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)
    bound.bind((str(address), 0))
    return bound


async def _receive_exactly(client: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        if not (more := await receive(client, length - len(data))):
            raise EOFError
        data += more
    return data


class Listeners:
    def __init__(self, tenants: Tenants, upstream: Upstream, front: Front) -> None:
        self._front = front
        self._tenants = tenants
        self._upstream = upstream
        self._answers = Answers(tenants, upstream)
        self._loop = asyncio.get_running_loop()
        self._ports: dict[Address, Ports] = {}
        self._servers: list[asyncio.Server] = []
        self._questions: set[asyncio.Task[None]] = set()

    async def ports_on(self, address: Address) -> Ports:
        if address not in self._ports:
            udp = _bind(address, socket.SOCK_DGRAM)
            udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
            self._loop.add_reader(udp.fileno(), self._read_questions, udp)
            ports = (self._listen(address, self._serve_dns), self._listen(address, self._serve_relay))
            web = _bind(address, socket.SOCK_STREAM)
            self._ports[address] = (udp.getsockname()[1], *ports, web.getsockname()[1])
            self._servers.append(await self._loop.create_server(self._front, sock=web, backlog=4096))
        return self._ports[address]

    def _listen(self, address: Address, serve: Serve) -> int:
        listener = _bind(address, socket.SOCK_STREAM)
        tune(listener)
        listener.listen(4096)
        self._loop.add_reader(listener.fileno(), self._accept, listener, serve)
        return int(listener.getsockname()[1])

    def _tenant_at(self, host: str) -> Tenant | None:
        tenant = self._tenants.by_address.get(parse_address(host))
        return tenant if tenant and not tenant.stopped else None

    def _read_questions(self, udp: socket.socket) -> None:
        with suppress(BlockingIOError):
            for _ in range(_BATCH):
                wire, caller = udp.recvfrom(MAX_QUESTION + 1)
                if (tenant := self._tenant_at(caller[0])) and tenant.may_query():
                    task = self._loop.create_task(self._answer_datagram(udp, tenant, wire, caller))
                    self._questions.add(task)
                    task.add_done_callback(self._questions.discard)

    async def _answer_datagram(self, udp: socket.socket, tenant: Tenant, wire: bytes, caller: tuple[str, int]) -> None:
        if reply := await self._answers.answer(tenant, wire, over_udp=True):
            with suppress(OSError):
                udp.sendto(reply, caller)

    def _accept(self, listener: socket.socket, serve: Serve) -> None:
        try:
            client, caller = listener.accept()
        except OSError:
            return
        client.setblocking(False)
        # Unless a connection ends properly it is reset, so that a cut-off download cannot pass for a whole one.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        tenant = self._tenant_at(caller[0])
        if tenant is None or len(tenant.connections) >= MAX_CONNECTIONS:
            if tenant:
                tenant.deny("network.edge_limit", "(connections)", 0, "tcp")
            client.close()
            return

        def finished(task: asyncio.Task[None]) -> None:
            del tenant.connections[task]
            client.close()

        task = self._loop.create_task(self._serve_to_end(serve, tenant, client))
        tenant.connections[task] = None
        task.add_done_callback(finished)

    async def _serve_to_end(self, serve: Serve, tenant: Tenant, client: socket.socket) -> None:
        with suppress(OSError):
            await serve(tenant, client)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes(8))

    async def _serve_relay(self, tenant: Tenant, client: socket.socket) -> None:
        await Relay(self._tenants, self._upstream, tenant, client).run()

    async def _serve_dns(self, tenant: Tenant, client: socket.socket) -> None:
        with suppress(EOFError):
            while True:
                async with asyncio.timeout(_IDLE_DNS_SECONDS):
                    length = int.from_bytes(await _receive_exactly(client, 2))
                    wire = await _receive_exactly(client, min(length, MAX_QUESTION + 1))
                    reply = await self._answers.answer(tenant, wire, over_udp=False) if tenant.may_query() else None
                    if reply is None:
                        return
                    await send(client, len(reply).to_bytes(2) + reply)
                await asyncio.sleep(0)
