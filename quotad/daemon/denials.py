"""Gathering what the firewall and the edge refused into one tally for each sandbox."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from quotad.daemon.held import Held
from quotad.daemon.metrics import Metrics
from quotad.daemon.network import Network
from quotad.daemon.sandbox import Sandbox
from quotad.daemon.tasks import Shared
from quotad.edge.protocol import Report
from quotad.kernel.firewall import Refusal
from quotad.kernel.nftables import NftablesError
from quotad.policy import verdicts
from quotad.policy.addresses import Address
from quotad.store import history
from quotad.store.database import Store

_NAMES_KEPT = 4096
_REFUSED_EVEN_IF_OBSERVED = {
    "network.metadata",
    "network.edge_limit",
    "gateway.upstreams",
    "gateway.routes",
    "proposals",
}


class Denials:
    def __init__(self, network: Network, store: Store, metadata: frozenset[Address], metrics: Metrics) -> None:
        self.collect = Shared(self._collect)
        self.evaluate: Callable[[Held], None] = lambda held: None
        self._network = network
        self._store = store
        self._index = network.index
        self._outbound: Counter[Sandbox] = Counter()
        self._node = verdicts.Node(network.index.by_address, metadata)
        self._metrics = metrics

    async def _collect(self) -> None:
        refusals = []
        # A table that is being repaired has nothing to tell.
        with suppress(NftablesError):
            refusals = await self._network.worker(self._network.firewall.take_refusals) if self._index.by_id else []
        # Asked second, so that every name behind those flows is known.
        await self._network.edge.catch_up()
        while self._network.edge.reports:
            self._take_report(self._network.edge.reports.popleft())
        for refusal in refusals:
            if sandbox := self._index.by_address.get(refusal.sandbox):
                self._take_refusal(sandbox, refusal)
        self._feed_signals()
        self._store.commit()

    def _feed_signals(self) -> None:
        while self._outbound:
            sandbox, count = self._outbound.popitem()
            # The reading before is what dates these to now.
            self.evaluate(sandbox.held)
            sandbox.denied += count
            self.evaluate(sandbox.held)

    def _take_report(self, report: Report) -> None:
        for sandbox_id, address, name in report.resolved:
            if sandbox := self._index.by_id.get(sandbox_id):
                sandbox.resolved_names[address] = name
                if len(sandbox.resolved_names) > _NAMES_KEPT:
                    del sandbox.resolved_names[next(iter(sandbox.resolved_names))]
        for sandbox_id, rule, host, port, protocol, count in report.denials:
            if sandbox := self._index.by_id.get(sandbox_id):
                self._add(sandbox, count, rule, host, port, protocol)

    def _take_refusal(self, sandbox: Sandbox, refusal: Refusal) -> None:
        if refusal.remote is None:
            rule = "network.inbound" if refusal.inbound else "network"
            self._add(sandbox, refusal.count, rule, history.OTHER_DESTINATIONS)
            return
        policy, host, rule = sandbox.held.session.effective.network, str(refusal.remote), "network.inbound"
        if not refusal.inbound:
            verdict = verdicts.judge_address(policy, self._node, refusal.remote, refusal.protocol, refusal.port)
            # What the policy allows on its face was refused for being the node's, or for where DNAT sent it.
            rule = "network.allow_private" if verdict.allowed else verdict.ground
            name = sandbox.resolved_names.get(refusal.remote)
            if name and rule == "network.allow" and refusal.protocol == "tcp":
                if not verdicts.judge_name(policy, name, "tcp", refusal.port).allowed:
                    host = name
                elif sandbox.held.session.effective.observes:
                    return
        self._add(sandbox, refusal.count, rule, host, refusal.port or 0, refusal.protocol)

    def _add(self, sandbox: Sandbox, count: int, rule: str, host: str, port: int = 0, protocol: str = "") -> None:
        observed = sandbox.held.session.effective.observes and rule not in _REFUSED_EVEN_IF_OBSERVED
        denial = history.Denial(sandbox.record.session, sandbox.id, rule, host, port, protocol, observed)
        history.add_denial(self._store, denial, count, time.time())
        if not observed and not sandbox.held.session.is_canary:
            self._metrics.denials.labels(rule).inc(count)
            # An outsider who knocks must not be able to trip the session.
            if rule != "network.inbound":
                self._outbound[sandbox] += count
