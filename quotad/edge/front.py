"""The HTTP server that sandboxes reach as quotad.internal: who is calling, and how much of the edge they may use."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from quotad.edge.tenants import Tenant, Tenants
from quotad.gateway.refusals import Refusal
from quotad.policy.addresses import parse_address

MAX_CALLS = 512
MAX_CONNECTIONS = 1024
MAX_BODY = 32 << 20
# In requests and replies that are held in memory: for one sandbox, and for all.
MAX_HELD, _MAX_HELD_BY_ALL = 128 << 20, 384 << 20
_BODY_SECONDS = 120

# A sandbox could otherwise fill the log with its malformed requests.
_log = logging.getLogger(__name__)
_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


def _too_large(most: int) -> Refusal:
    return Refusal("too_large", f"the request is over {most >> 10} KiB")


@dataclass(slots=True)
class Visit:
    request: web.BaseRequest
    tenant: Tenant
    front: Front
    kind: str | None = None
    """Whose shape a refusal takes."""
    held: int = 0

    def hold(self, size: int) -> bool:
        """Count bytes against the sandbox until the request ends. False, and not counted, if they do not fit."""
        if self.tenant.held_bytes + size > MAX_HELD or self.front.held_bytes + size > _MAX_HELD_BY_ALL:
            return False
        self.held += size
        self.tenant.held_bytes += size
        self.front.held_bytes += size
        return True

    async def body(self, most: int = MAX_BODY) -> bytes:
        if self.tenant.calls > MAX_CALLS:
            raise Refusal("too_many_calls", f"this sandbox has {MAX_CALLS} calls in flight already")
        content, chunks, size = self.request.content, [], 0
        if (self.request.content_length or 0) > most:
            raise _too_large(most)
        if self.request.headers.get("Expect", "").lower() == "100-continue":
            await self.request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            while not content.at_eof():
                if not (chunk := content.read_nowait()):
                    async with asyncio.timeout(_BODY_SECONDS):
                        chunk = await content.readany()
                chunks.append(chunk)
                if (size := size + len(chunks[-1])) > most:
                    raise _too_large(most)
                if not self.hold(len(chunks[-1])):
                    raise Refusal(
                        "too_many_calls", f"this sandbox has {MAX_HELD >> 20} MiB in flight, or the node is full"
                    )
        except TimeoutError, HttpProcessingError, web.RequestPayloadError, ConnectionError:
            raise Refusal("bad_request", "the request's body did not arrive whole") from None
        return b"".join(chunks)


Handler = Callable[[Visit], Awaitable[web.StreamResponse]]


def json_reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(content), status=status, headers=headers, content_type="application/json")


class Front(web.Server):
    def __init__(self, tenants: Tenants, own_routes: dict[str, Handler], gateway: Handler) -> None:
        """`own_routes` are by the path's first segment. Any other names an upstream."""
        super().__init__(self._serve, logger=_log, access_log=None, auto_decompress=False, keepalive_timeout=120)
        self.held_bytes = 0
        self._tenants = tenants
        self._own_routes = own_routes
        self._gateway = gateway
        self._callers: dict[object, tuple[Tenant, asyncio.Transport]] = {}

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        caller = transport.get_extra_info("peername")
        tenant = self._tenants.by_address.get(parse_address(caller[0])) if caller else None
        if tenant and len(tenant.visitors) < MAX_CONNECTIONS:
            self._callers[handler] = tenant, transport
            tenant.visitors.add(transport)
            return
        if tenant:
            tenant.deny("network.edge_limit", "(connections)", 0, "tcp")
        transport.abort()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        if caller := self._callers.pop(handler, None):
            caller[0].visitors.discard(caller[1])

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        if (caller := self._callers.get(request.protocol)) is None:
            return web.Response(status=403)
        tenant = caller[0]
        visit = Visit(request, tenant, self)
        tenant.calls += 1
        try:
            return await self._own_routes.get(request.raw_path[1:].partition("/")[0], self._gateway)(visit)
        except Refusal as refusal:
            return json_reply(refusal.body(visit.kind), refusal.status, refusal.headers)
        finally:
            tenant.calls -= 1
            visit.hold(-visit.held)
