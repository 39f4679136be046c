"""The edge's life: drop privileges, follow the enforcer, and go on serving while it is away."""

import asyncio
import gc
import logging
import os
import resource
import signal
from contextlib import suppress
from typing import assert_never

import anyio
import dns.asyncbackend
import dns.rdata
import uvloop

from quotad import syscalls
from quotad.edge import protocol
from quotad.edge.desk import Desk
from quotad.edge.enforcer_link import EnforcerLink
from quotad.edge.front import Front
from quotad.edge.gateway import Gateway
from quotad.edge.listeners import Listeners
from quotad.edge.mcp_server import McpServer
from quotad.edge.tenants import Tenants
from quotad.edge.upstream import Upstream
from quotad.errors import Refused
from quotad.imports import finish_lazy_imports

_RECONNECT_SECONDS = 0.05


class Edge:
    def __init__(self) -> None:
        self._tenants, self._upstream, self._enforcer = Tenants(), Upstream(), EnforcerLink()
        self._gateway = Gateway(self._enforcer)
        desk = Desk(self._enforcer)
        front = Front(self._tenants, {"v1": desk.serve, "mcp": McpServer(desk).serve}, self._gateway.serve)
        self._listeners = Listeners(self._tenants, self._upstream, front)

    async def _take(self, message: protocol.ToEdge, writer: asyncio.StreamWriter) -> None:
        match message:
            case protocol.Answer():
                self._enforcer.take(message)
            case protocol.Welcome():
                self._tenants.welcome(message)
                self._upstream.servers = message.resolvers
                self._enforcer.connect(writer, [await self._listeners.ports_on(each) for each in message.listen])
            case protocol.PutUpstreams():
                self._gateway.put(message)
            case protocol.PutPolicy():
                self._tenants.put_policy(message)
            case protocol.PutSandbox():
                self._tenants.put(message)
            case protocol.RemoveSandbox():
                self._tenants.remove(message.id)
            case protocol.AskForReport():
                self._enforcer.send(self._tenants.take_report())
            case _:
                assert_never(message)

    async def follow(self, path: str) -> None:
        reader, writer = await asyncio.open_unix_connection(path, limit=protocol.MAX_LINE)
        try:
            greeted = False
            while (line := await reader.readline()).endswith(b"\n"):
                if not greeted:
                    # On a mismatch the edge exits, and its supervisor starts the version that is now installed.
                    protocol.check_version(line)
                    greeted = True
                await self._take(protocol.TO_EDGE.validate_json(line), writer)
        finally:
            self._enforcer.disconnect()
            writer.close()


async def _serve(path: str) -> None:
    edge = Edge()
    while True:
        with suppress(OSError):
            await edge.follow(path)
        await asyncio.sleep(_RECONNECT_SECONDS)


def serve(admin_socket: str, uid: int, parent: int | None = None) -> None:
    """With a parent, end when it does."""
    # The package may sit where the edge's user cannot read, so what it needs is imported now.
    anyio.run(anyio.sleep, 0)  # Its first run, here and not the MCP server's, imports its asyncio half.
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")
    finish_lazy_imports()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.setpriority(os.PRIO_PROCESS, 0, max(os.getpriority(os.PRIO_PROCESS, 0), 0))
    if os.geteuid() == 0:
        syscalls.drop_privileges(uid, uid)
    elif os.geteuid() != uid:
        raise Refused(f"the firewall confines the edge by its user id; run it as {uid}, or as root to have it switch")
    # It has the upstreams' keys, which no core dump and no process of the same user may read.
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
    if parent:
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
    # Its complaints are about what sandboxes send.
    logging.getLogger("mcp").setLevel(logging.CRITICAL)
    gc.freeze()
    uvloop.run(_serve(protocol.socket_path(admin_socket)))
