"""What the edge knows of each sandbox. A caller is known by its address, which its link's filter has pinned."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from quotad.edge import protocol
from quotad.edge.protocol import EdgeRule
from quotad.edge.splicing import Pipes
from quotad.policy import verdicts
from quotad.policy.addresses import Address, metadata_addresses
from quotad.policy.network import NetworkPolicy
from quotad.policy.rules import Tools

MAX_CONNECTIONS = 256
QUERIES_PER_SECOND = 200
QUERY_BURST = 1000
# Of the edge's one core, for parsing what one sandbox sends.
_PARSING_SHARE, _PARSING_BURST = 0.25, 0.2
_ANSWERS_KEPT = 4096
# Clients use an answer for longer than its TTL.
_ANSWER_SECONDS = 60
_DESTINATIONS_PER_REPORT = 100


@dataclass(eq=False)
class Tenant:
    id: str
    addresses: list[Address]
    policy: NetworkPolicy
    observes: bool = False
    stopped: bool = False
    tools: Tools = field(default_factory=Tools)
    upstreams: tuple[str, ...] = ()
    polling_tools: frozenset[str] = frozenset()
    visitors: set[asyncio.Transport] = field(default_factory=set)
    """Its connections to quotad.internal. A pause leaves them, so that a reply which is paid for arrives after it."""
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)
    """It puts one question to the enforcer at a time."""
    calls: int = 0
    held_bytes: int = 0
    connections: dict[asyncio.Task[None], tuple[str, int] | None] = field(default_factory=dict)
    """Each with the name and port that it is relayed to, once it is."""
    denials: Counter[tuple[EdgeRule, str, int, Literal["tcp", "dns"]]] = field(default_factory=Counter)
    newly_resolved: dict[Address, str] = field(default_factory=dict)
    pipes: Pipes = field(default_factory=Pipes)
    _answers: dict[tuple[Address, str], float] = field(default_factory=dict)
    _queries_paid_until: float = 0
    _parsing_paid_until: float = 0

    async def parse[Parsed](self, parser: Callable[[bytes], Parsed], data: bytes) -> Parsed:
        while (wait := self._parsing_paid_until - _PARSING_BURST - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        started = time.monotonic()
        try:
            return parser(data)
        finally:
            cost = (time.monotonic() - started) / _PARSING_SHARE
            self._parsing_paid_until = max(self._parsing_paid_until, started) + cost

    def may_query(self) -> bool:
        now = time.monotonic()
        paid_until = max(self._queries_paid_until, now) + 1 / QUERIES_PER_SECOND
        if paid_until > now + QUERY_BURST / QUERIES_PER_SECOND:
            self.deny("network.edge_limit", "(queries)", 0, "dns")
            return False
        self._queries_paid_until = paid_until
        return True

    def deny(self, rule: EdgeRule, host: str, port: int, over: Literal["tcp", "dns"]) -> None:
        key = (rule, host, port, over)
        listed = key in self.denials or len(self.denials) < _DESTINATIONS_PER_REPORT
        self.denials[key if listed else (rule, "(others)", 0, over)] += 1

    def remember_answer(self, name: str, address: Address, ttl: int) -> None:
        self._answers.pop((address, name), None)
        self._answers[address, name] = time.monotonic() + ttl + _ANSWER_SECONDS
        if len(self._answers) > _ANSWERS_KEPT:
            del self._answers[next(iter(self._answers))]
        if len(self.newly_resolved) < _ANSWERS_KEPT:
            self.newly_resolved[address] = name

    def was_told(self, name: str, address: Address) -> bool:
        return self._answers.get((address, name), 0) > time.monotonic()

    def names_told_for(self, address: Address) -> list[str]:
        return [name for told, name in self._answers if told == address and self.was_told(name, address)]

    def allows(self, name: str, port: int) -> bool:
        return not self.stopped and verdicts.judge_name(self.policy, name, "tcp", port).allowed

    def end_disallowed_connections(self) -> None:
        for task, target in self.connections.items():
            if self.stopped or (target and not self.allows(*target)):
                task.cancel()


class Tenants:
    def __init__(self) -> None:
        self.by_address: dict[Address, Tenant] = {}
        self.node = verdicts.Node(self.by_address)
        self.cluster_domain: str | None = None
        self.own_addresses: list[Address] = []
        self._by_id: dict[str, Tenant] = {}
        self._policies: dict[str, tuple[NetworkPolicy, Tools]] = {}

    def welcome(self, message: protocol.Welcome) -> None:
        self.node = verdicts.Node(self.by_address, metadata_addresses(message.extra_metadata))
        self.cluster_domain, self.own_addresses = message.cluster_domain, message.listen
        self._policies.clear()
        for gone in self._by_id.keys() - set(message.sandboxes):
            self.remove(gone)

    def put_policy(self, message: protocol.PutPolicy) -> None:
        if message.network is None:
            self._policies.pop(message.digest, None)
        else:
            self._policies[message.digest] = (
                NetworkPolicy.model_validate(message.network),
                Tools.model_validate(message.tools),
            )

    def put(self, message: protocol.PutSandbox) -> None:
        policy, tools = self._policies[message.policy]
        tenant = self._by_id.setdefault(message.id, Tenant(message.id, [], policy))
        self._set_addresses(tenant, message.addresses)
        tenant.policy, tenant.observes, tenant.stopped = policy, message.observes, message.stopped
        tenant.tools, tenant.upstreams = tools, message.upstreams
        tenant.polling_tools = frozenset(message.polling_tools)
        tenant.end_disallowed_connections()

    def remove(self, sandbox_id: str) -> None:
        if tenant := self._by_id.pop(sandbox_id, None):
            self._set_addresses(tenant, [])
            tenant.stopped = True
            for transport in list(tenant.visitors):
                transport.abort()
            tenant.end_disallowed_connections()

    def _set_addresses(self, tenant: Tenant, addresses: list[Address]) -> None:
        for address in tenant.addresses:
            if self.by_address.get(address) is tenant:
                del self.by_address[address]
        tenant.addresses = addresses
        self.by_address |= dict.fromkeys(addresses, tenant)

    def take_report(self) -> protocol.Report:
        """What does not fit waits for the next report."""
        report = protocol.Report()
        for tenant in self._by_id.values():
            while tenant.denials and len(report.denials) < protocol.MAX_REPORTED:
                key, count = tenant.denials.popitem()
                report.denials.append((tenant.id, *key, count))
            while tenant.newly_resolved and len(report.resolved) < protocol.MAX_REPORTED:
                report.resolved.append((tenant.id, *tenant.newly_resolved.popitem()))
        return report
