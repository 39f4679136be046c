"""The edge's life: drop privileges, follow the enforcer, and go on serving while it is away."""

import asyncio
import encodings.idna  # noqa: F401 (sockets load it on first use)
import gc
import os
import resource
import signal
from contextlib import suppress
from typing import assert_never

import dns.asyncbackend
import dns.rdata
import uvloop

from quotad import syscalls
from quotad.edge import protocol
from quotad.edge.listeners import Listeners
from quotad.edge.tenants import Tenants
from quotad.edge.upstream import Upstream
from quotad.errors import Refused

_RECONNECT_SECONDS = 0.05


async def _follow(path: str, tenants: Tenants, upstream: Upstream, listeners: Listeners) -> None:
    reader, writer = await asyncio.open_unix_connection(path, limit=protocol.MAX_LINE)
    try:
        while (line := await reader.readline()).endswith(b"\n"):
            match message := protocol.TO_EDGE.validate_json(line):
                case protocol.Welcome():
                    tenants.welcome(message)
                    upstream.servers = message.resolvers
                    writer.write(protocol.Listening(ports=[listeners.ports_on(each) for each in message.listen]).line())
                case protocol.PutPolicy():
                    tenants.put_policy(message)
                case protocol.PutSandbox():
                    tenants.put(message)
                case protocol.RemoveSandbox():
                    tenants.remove(message.id)
                case protocol.AskForReport():
                    writer.write(tenants.take_report().line())
                case _:
                    assert_never(message)
    finally:
        writer.close()


async def _serve(path: str) -> None:
    tenants, upstream = Tenants(), Upstream()
    listeners = Listeners(tenants, upstream)
    while True:
        with suppress(OSError):
            await _follow(path, tenants, upstream, listeners)
        await asyncio.sleep(_RECONNECT_SECONDS)


def serve(admin_socket: str, uid: int, parent: int | None = None) -> None:
    """With a parent, end when it does."""
    # The package may sit where the edge's user cannot read, so nothing can be imported later.
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.setpriority(os.PRIO_PROCESS, 0, max(os.getpriority(os.PRIO_PROCESS, 0), 0))
    if os.geteuid() == 0:
        syscalls.drop_privileges(uid, uid)
    elif os.geteuid() != uid:
        raise Refused(f"the firewall confines the edge by its user id; run it as {uid}, or as root to have it switch")
    if parent:
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
    gc.freeze()
    uvloop.run(_serve(protocol.socket_path(admin_socket)))
