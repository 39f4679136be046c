"""One call to a paid API, top to bottom: route, price, reserve, forward with the real key, settle."""

import asyncio
import ssl
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Literal

import aiohttp
from aiohttp import web
from yarl import URL

from quotad.edge import protocol
from quotad.edge.enforcer_link import EnforcerLink
from quotad.edge.front import Visit
from quotad.gateway import calls, fingerprints
from quotad.gateway.calls import Call
from quotad.gateway.prices import Prices
from quotad.gateway.refusals import Refusal
from quotad.gateway.replies import LONGEST_KEPT, Reading, Redactor, StreamReading
from quotad.gateway.upstreams import Route, Upstream

BOUND_HEADER = "quotad-max-output-tokens"
# Not OpenAI-Organization and its like, which would choose who pays.
_ASKED_WITH = ("accept", "content-type", "user-agent", "idempotency-key", "anthropic-version", "anthropic-beta")
_ANSWERED_WITH = ("content-type", "retry-after", "x-should-retry", "request-id", "x-request-id", "etag")
_RATE_LIMITS = ("x-ratelimit-", "anthropic-ratelimit-")
# These say that nobody knows whether the work was done.
_MAY_BE_BILLED = {502, 504, 524}
_CONNECT_SECONDS = 10
_SLOW_READER_SECONDS = 600


class _Access:
    def __init__(self, name: str, given: protocol.UpstreamAccess) -> None:
        self.given = given
        self.upstream = upstream = Upstream.model_validate(given.upstream)
        self.prices = Prices(name, upstream)
        self.base = upstream.base
        self.passed_on = (*_ASKED_WITH, *upstream.headers)
        self.timeout = aiohttp.ClientTimeout(None, sock_connect=_CONNECT_SECONDS, sock_read=upstream.timeout)
        self.tls = ssl.create_default_context(cadata=given.certificates) if given.certificates else True


@dataclass(slots=True)
class _Bill:
    """As it stands, should the call end now."""

    usd: Decimal | None = None
    """None: all that was reserved."""
    outcome: Literal["done", "failed", "unsent"] = "done"


class Gateway:
    def __init__(self, enforcer: EnforcerLink) -> None:
        self._enforcer = enforcer
        self._upstreams: dict[str, _Access] = {}
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("content-type",),
        )

    def put(self, message: protocol.PutUpstreams) -> None:
        self._upstreams = {name: _Access(name, given) for name, given in message.upstreams.items()}

    async def serve(self, visit: Visit) -> web.StreamResponse:
        request, tenant = visit.request, visit.tenant
        path, _, query = request.raw_path.partition("?")
        name, slash, path = path[1:].partition("/")
        access = self._upstreams.get(name := name.lower())
        visit.kind = access.upstream.kind if access else None
        if access is None or name not in tenant.upstreams:
            tenant.deny("gateway.upstreams", name if access else "(unknown)", 0, "tcp")
            allowed = ", ".join(each for each in tenant.upstreams if each in self._upstreams) or "none"
            raise Refusal("not_allowed", f"this session may not use the upstream {name[:64]!r}; it may use: {allowed}")
        if (found := access.upstream.find_route(request.method, slash + path)) is None:
            tenant.deny("gateway.routes", name, 0, "tcp")
            raise Refusal("not_allowed", f"{request.method} {(slash + path)[:200]!r} is not a declared route of {name}")
        if access.given.key is None:
            raise Refusal("unavailable", f"the key of {name} cannot be read on this node")
        (route, path), body, call = found, await visit.body(), None

        if isinstance(route, Route):
            usd = least_usd = route.usd
            of_request = partial(fingerprints.of_request, request.method, f"{name}{path}", list(request.query.items()))
            fingerprint = fingerprints.Fingerprint() if route.polling else await tenant.parse(of_request, body)
        else:
            betas = request.headers.get("anthropic-beta", "").lower()
            prepare = partial(
                calls.prepare, route, prices=access.prices, polling_tools=tenant.polling_tools, betas=betas
            )
            call = await tenant.parse(prepare, body)
            usd, least_usd, fingerprint = call.most_usd, call.least_usd, call.fingerprint
            query = "beta=true" if query == "beta=true" else ""

        granted = await self._enforcer.reserve(
            protocol.Reserve(
                id=self._enforcer.new_id(),
                sandbox=tenant.id,
                upstream=name,
                usd=usd,
                least_usd=least_usd,
                fingerprint=fingerprint,
            )
        )
        bill = _Bill()
        try:
            if call:
                assert granted.usd is not None
                call.fit_into(granted.usd)
                body, call.document = call.body, {}
            url = URL(f"{access.base}{path}{'?' * bool(query)}{query.partition('#')[0]}", encoded=True)
            return await self._forward(visit, access, url, body, call, bill)
        finally:
            self._enforcer.settle(protocol.Settle(id=granted.id, usd=bill.usd, outcome=bill.outcome))

    async def _forward(
        self, visit: Visit, access: _Access, url: URL, body: bytes, call: Call | None, bill: _Bill
    ) -> web.StreamResponse:
        request, key = visit.request, access.given.key or ""
        headers = {name: value for name in access.passed_on if (value := request.headers.get(name))}
        headers |= [access.upstream.authorization(key), *([("content-type", "application/json")] if call else [])]
        try:
            reply = await self._client.request(
                request.method,
                url,
                data=body or None,
                headers=headers,
                allow_redirects=False,
                timeout=access.timeout,
                ssl=access.tls,
                proxy=access.given.proxy,
            )
        except aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError, ValueError:
            bill.outcome = "unsent"
            raise Refusal("upstream_failed", "the upstream cannot be reached") from None
        except aiohttp.ClientError, OSError:
            bill.outcome = "failed"
            raise Refusal("upstream_failed", "the upstream did not answer") from None
        async with reply:
            if reply.status >= 300:
                bill.usd, bill.outcome = None if reply.status in _MAY_BE_BILLED else Decimal(0), "failed"
            # A provider quotes part of a key that it rejects.
            if reply.status == 401:
                raise Refusal("unavailable", "the upstream rejects this node's key")
            if 300 <= reply.status < 400 and reply.status != 304:
                raise Refusal("not_allowed", "the upstream redirects this call, and no redirect is followed")
            return await self._pass_back(visit, access, reply, call if reply.status < 300 else None, bill)

    async def _pass_back(
        self, visit: Visit, access: _Access, reply: aiohttp.ClientResponse, call: Call | None, bill: _Bill
    ) -> web.StreamResponse:
        key, content, request = access.given.key or "", reply.content, visit.request
        headers = {
            name: value
            for name, value in reply.headers.items()
            if name.lower().startswith(_ANSWERED_WITH + _RATE_LIMITS) and key not in value
        }
        headers |= {BOUND_HEADER: str(call.bound)} if call and call.is_bounded_here else {}
        is_stream = reply.content_type == "text/event-stream"
        reading = call and (StreamReading(call.hides_usage) if is_stream else Reading())
        redactor, response, most_kept = Redactor(key), None, 0
        try:
            while True:
                data = await content.readany()
                if reading:
                    data = reading.feed(data)
                    grown, most_kept = len(reading.kept) - most_kept, max(most_kept, len(reading.kept))
                    if grown > 0 and (most_kept > LONGEST_KEPT or not visit.hold(grown)):
                        data, reading = data + bytes(reading.kept) * is_stream, None
                if is_last := content.at_eof():
                    data += reading.finish() if reading else b""
                    bill.usd = call.cost(reading, access.prices) if call and reading else bill.usd
                data = redactor.feed(data) + (redactor.finish() if is_last else b"")
                if response is None and is_last:
                    return web.Response(status=reply.status, headers=headers, body=data)
                if response is None:
                    response = web.StreamResponse(status=reply.status, headers=headers)
                    await response.prepare(request)
                async with asyncio.timeout(_SLOW_READER_SECONDS):
                    await response.write(data)
                if is_last:
                    return response
        except aiohttp.ClientError, OSError:
            bill.outcome = "failed"
            if response is None:
                raise Refusal("upstream_failed", "the upstream's reply broke off") from None
            # A reply that was ended properly would pass for a whole one.
            if request.transport:
                request.transport.abort()
            return response
