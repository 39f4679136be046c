"""The enforcer's side of the gateway: telling the edge of the upstreams, and answering it about each call."""

import asyncio
import socket
import urllib.request
from contextlib import suppress
from decimal import Decimal

from yarl import URL

from quotad.core.loops import Fingerprint
from quotad.core.purses import ZERO
from quotad.daemon.metrics import Metrics
from quotad.daemon.network import Network
from quotad.daemon.settings import Settings
from quotad.daemon.spending import Order, Spending
from quotad.daemon.tasks import spawn
from quotad.daemon.treasury import Treasury
from quotad.edge import protocol
from quotad.gateway.refusals import Refusal
from quotad.gateway.upstreams import DeclaredUpstream, Upstream
from quotad.kernel.nftables import NftablesError
from quotad.outbound.retrying import Unavailable
from quotad.policy.addresses import Address, parse_address
from quotad.policy.schema import Profile

_ONE = Decimal(1)
# The edge may still be using an answer that the node's resolver no longer gives.
_ADDRESSES_KEPT = 32


def _for_edge(declared: DeclaredUpstream) -> protocol.UpstreamAccess:
    url, key = URL(declared.base), None
    # Until it can be read, the upstream's calls are refused.
    with suppress(Unavailable):
        key = declared.key.reveal()
    proxy = None if urllib.request.proxy_bypass(url.host or "") else urllib.request.getproxies().get(url.scheme)
    return protocol.UpstreamAccess(
        upstream={name: value for name, value in declared.as_written().items() if name in Upstream.model_fields},
        key=key,
        certificates=declared.ca_file.read_text(errors="replace") if declared.ca_file else None,
        proxy=proxy,
    )


class Gateway:
    def __init__(
        self, settings: Settings, network: Network, spending: Spending, treasury: Treasury, metrics: Metrics
    ) -> None:
        self._upstreams = settings.upstreams
        self._network = network
        self._edge = network.edge
        self._spending = spending
        self._treasury = treasury
        self._metrics = metrics
        self._upstream_of: dict[str, str] = {}
        self._endpoints: dict[str, list[tuple[Address, int]]] = {name: [] for name in settings.upstreams}
        self._edge.handle(protocol.Reserve, self._reserve)
        self._edge.handle(protocol.Settle, self._settle)
        self._edge.handle(protocol.Listening, self._take_stock)

    def environment_for(self, profile: Profile) -> dict[str, str]:
        """What points the providers' SDKs at the gateway. They want a key, so they get a worthless one."""
        variables: dict[str, str] = {}
        for name in reversed([name for name in profile.gateway.upstreams if name in self._upstreams]):
            kind = self._upstreams[name].kind
            prefix = (name.replace("-", "_") if kind == "http" else kind).upper()
            variables |= {
                f"{prefix}_BASE_URL": f"http://{protocol.HOST}/{name}",
                f"{prefix}_API_KEY": "added-by-quotad",
            }
        return variables

    async def publish(self) -> None:
        """Keys are rotated, and names move."""
        access = {name: _for_edge(declared) for name, declared in self._upstreams.items()}
        self._edge.set_upstreams(protocol.PutUpstreams(upstreams=access))
        before = {name: list(endpoints) for name, endpoints in self._endpoints.items()}
        await asyncio.gather(
            *(self._locate(name, each.proxy or self._upstreams[name].base) for name, each in access.items())
        )
        if self._endpoints != before:
            endpoints = {*each for each in self._endpoints.values()}
            # If the table is damaged, its repair has them.
            with suppress(NftablesError):
                await self._network.worker(self._network.firewall.set_upstreams, endpoints)

    async def _locate(self, name: str, address: str) -> None:
        url, known = URL(address), self._endpoints[name]
        with suppress(OSError):
            found = await asyncio.get_running_loop().getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
            known += {(parse_address(str(each[4][0])), url.port or 0) for each in found}.difference(known)
            del known[:-_ADDRESSES_KEPT]

    def _reserve(self, asked: protocol.Reserve) -> None:
        amounts = {"api_calls": _ONE, "api_usd": asked.usd}
        order = Order(asked.id, asked.sandbox, amounts, Fingerprint(*asked.fingerprint), asked.least_usd)
        try:
            if self._spending.admit_now(order):
                self._answer(asked, order)
            else:
                spawn(self._reserve_later(asked, order, self._edge.connection))
        except Refusal as refusal:
            self._answer(asked, refusal)

    async def _reserve_later(self, asked: protocol.Reserve, order: Order, connection: object) -> None:
        try:
            await self._spending.admit(order)
        except Refusal as refusal:
            self._answer(asked, refusal)
            return
        if self._edge.connection is connection:
            self._answer(asked, order)
        else:
            self._spending.settle(order.call, dict.fromkeys(order.amounts, ZERO), failed=True)

    def _answer(self, asked: protocol.Reserve, outcome: Order | Refusal) -> None:
        upstream = asked.upstream if asked.upstream in self._upstreams else ""
        if isinstance(outcome, Order):
            self._edge.send(protocol.Answer(id=asked.id, usd=outcome.amounts["api_usd"]))
            self._upstream_of[asked.id] = upstream
        else:
            self._edge.send(protocol.Answer.refusing(asked.id, outcome))
        self._metrics.api_calls.labels(upstream, "admitted" if isinstance(outcome, Order) else outcome.code).inc()

    def _settle(self, told: protocol.Settle) -> None:
        amounts = {} if told.usd is None else {"api_usd": told.usd}
        if told.outcome == "unsent":
            amounts = {"api_calls": ZERO, "api_usd": ZERO}
        charged = self._spending.settle(told.id, amounts, failed=told.outcome != "done")
        self._metrics.api_usd.labels(self._upstream_of.pop(told.id, "")).inc(float(charged.get("api_usd", 0)))

    def _take_stock(self, greeting: protocol.Listening) -> None:
        """One of the two has restarted. A call that nobody knows the end of is charged all that it reserved."""
        for told in greeting.settled:
            self._settle(told)
        for call in self._treasury.open.keys() - set(greeting.in_flight):
            self._settle(protocol.Settle(id=call))
