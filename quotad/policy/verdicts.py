"""What a network policy says about one destination. The firewall's chains decide in the same order."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Literal

from quotad.policy import addresses, names
from quotad.policy.addresses import Address
from quotad.policy.network import PUBLIC, Destination, NetworkPolicy

Ground = Literal["network.allow", "network.allow_private", "network.inbound", "network.metadata"]


@dataclass(frozen=True)
class Verdict:
    allowed: bool
    ground: Ground
    """The list that opens the destination, or that would have to."""
    entry: Destination | None = None


@dataclass(frozen=True)
class Node:
    """What is known of the node that a verdict is given on."""

    own_addresses: Container[Address] = frozenset()
    """The node's and its sandboxes'."""
    metadata: frozenset[Address] = addresses.metadata_addresses()

    def is_private(self, address: Address) -> bool:
        return address in self.own_addresses or address in self.metadata or addresses.is_private(address)


def _first(rules: Iterable[Destination], ground: Ground, protocol: str, port: int | None) -> Verdict:
    entry = next((rule for rule in rules if rule.covers(protocol, port)), None)
    return Verdict(entry is not None, ground, entry)


def judge_address(policy: NetworkPolicy, node: Node, address: Address, protocol: str, port: int | None) -> Verdict:
    private = [rule for rule in policy.allow_private if rule.network and address in rule.network]
    if address in node.metadata:
        return _first((rule for rule in private if rule.host == str(address)), "network.metadata", protocol, port)
    verdict = _first(private, "network.allow_private", protocol, port)
    if verdict.allowed or node.is_private(address):
        return verdict
    public = (
        rule for rule in policy.address_rules if rule.host == PUBLIC or (rule.network and address in rule.network)
    )
    return _first(public, "network.allow", protocol, port)


def rules_for_name(policy: NetworkPolicy, name: str) -> list[Destination]:
    named = [*policy.name_rules.get(pattern, ()) for pattern in names.patterns_matching(name)]
    return named + policy.public_rules


def judge_name(policy: NetworkPolicy, name: str, protocol: str, port: int | None) -> Verdict:
    return _first(rules_for_name(policy, name), "network.allow", protocol, port)


def name_may_lead_to(policy: NetworkPolicy, node: Node, address: Address, port: int | None = None) -> bool:
    """Whether an allowed name may resolve to this address: a private one needs `allow_private`."""
    protocols = ("tcp",) if port else ("tcp", "udp", "icmp")
    return not node.is_private(address) or any(
        judge_address(policy, node, address, protocol, port).allowed for protocol in protocols
    )
