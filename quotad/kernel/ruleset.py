"""The text of quotad's nftables table. Only parsed addresses and numbers reach it.

Policies are written against a flow's conntrack entry, not the packet in hand. One chain therefore judges
both directions of a flow, on every packet, and a removed rule reaches established flows at once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import collapse_addresses, ip_network
from typing import Any

from quotad.kernel.layout import STAMP_ADMITTED, STAMP_ASKED, STAMP_PUBLIC, STAMP_UNASKED, STAMP_UNJUDGED
from quotad.kernel.pool import Pool
from quotad.policy import addresses
from quotad.policy.addresses import Address
from quotad.policy.network import PUBLIC, NetworkPolicy, PortRange, Rule

FAMILIES = {4: "ip", 6: "ip6"}
# Each comes before those that it jumps to.
POLICY_CHAINS = ("nat", "to4", "to6", "from4", "from6", "in", "out")
# Per sandbox, so that one cannot fill the tables and queues that all of them share.
_NEW_DENIALS = "20/second burst 200 packets"
_EDGE_REQUESTS = "1000/second burst 2000 packets"

# Each is an address and its port. A flow that another table's DNAT rewrote has two destinations.
_DIALLED = ("ct original {ip} daddr", "ct original proto-dst")
_REACHED = ("ct reply {ip} saddr", "ct reply proto-src")
_CALLER = ("ct original {ip} saddr", "ct reply proto-src")
_PACKET = ("{ip} daddr", "th dport")
# nft reads a flow's ports only after a match on the packet's protocol. ICMP is there for the flow's errors.
_WITH_PORTS = "meta l4proto { 1, 6, 17, 58 }"
_NODE = "fib daddr type { local, broadcast, anycast, multicast }"
_UNSEAL = "meta pkttype set host meta priority set 0 accept"

DENIAL_KEYS = {
    "out": "ct original {ip} saddr . ct original {ip} daddr . ct protocol . ct original proto-dst",
    "in": "ct reply {ip} saddr . ct original {ip} saddr . ct protocol . ct reply proto-src",
}


@dataclass(frozen=True, slots=True)
class Rules:
    """What the firewall needs of a profile. Sandboxes with equal rules share chains."""

    network: NetworkPolicy
    observes: bool

    @property
    def key(self) -> str:
        return self.network.digest + ("_observed" if self.observes else "")


@dataclass(frozen=True)
class EdgeEndpoint:
    address: Address
    dns_udp: int
    dns_tcp: int
    relay: int
    web: int


def _each_family(template: str) -> list[str]:
    return [template.replace("{ip}", ip).replace("{v}", str(version)) for version, ip in FAMILIES.items()]


def _set(items: Iterable[object]) -> str:
    return "{ " + ", ".join(map(str, items)) + " }"


def _ports(ranges: Iterable[PortRange]) -> str:
    merged: list[list[int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return _set(low if low == high else f"{low}-{high}" for low, high in merged)


def _matches(rules: Iterable[Rule], fields: tuple[str, str]) -> Iterator[str]:
    """One match for each family and service, so a long list of addresses costs one look-up."""
    by_flow = fields[0].startswith("ct ")
    grouped: dict[Any, list[Any]] = defaultdict(list)
    for rule in rules:
        for network in [rule.network] if rule.network else [ip_network("0.0.0.0/0"), ip_network("::/0")]:
            grouped[network.version, *rule.service].append(network)
    for (version, protocol, ports), networks in grouped.items():
        match = f"{fields[0].format(ip=FAMILIES[version])} {_set(collapse_addresses(networks))}"
        if protocol:
            number = {"tcp": 6, "udp": 17, "icmp": 1 if version == 4 else 58}[protocol]
            match += f" {'ct protocol' if by_flow else 'meta l4proto'} {number}"
        yield match + (f" {_WITH_PORTS * by_flow} {fields[1]} {_ports(ports)}" if ports else "")


def _private(field: str) -> list[str]:
    return [match for name in ("private", "held") for match in _each_family(f"{field} @{name}{{v}}")]


def _then(matches: Iterable[str], verdict: str) -> list[str]:
    return [f"{match} {verdict}" for match in matches]


def _outbound(rules: Rules, metadata: frozenset[Address]) -> list[str]:
    network = rules.network
    refuse = "goto observe_out" if rules.observes else "goto refuse_out"
    exact = [
        rule
        for rule in network.allow_private
        if rule.network and rule.network.num_addresses == 1 and rule.network.network_address in metadata
    ]
    return [
        "ct status dnat jump if_edge",
        f"meta priority {STAMP_ADMITTED} return",
        *_then([*_matches(exact, _DIALLED), *_matches(exact, _REACHED)], "goto admit"),
        *_then(_each_family(f"{_DIALLED[0]} @metadata{{v}}"), "goto refuse_out"),
        *_then(_each_family(f"ct status dnat {_REACHED[0]} @metadata{{v}}"), "goto refuse_out"),
        *_then(
            [*_matches(network.allow_private, _DIALLED), *_matches(network.allow_private, _REACHED)],
            "goto admit",
        ),
        *_then([*_private(_DIALLED[0]), *_private(f"ct status dnat {_REACHED[0]}"), _NODE], refuse),
        *_then(_matches(network.address_rules, _DIALLED), "goto admit"),
        refuse,
    ]


def _inbound(rules: Rules) -> list[str]:
    refuse = "goto observe_in" if rules.observes else "goto refuse_in"
    inbound = rules.network.inbound
    return [
        *_then(_matches([rule for rule in inbound if rule.host != PUBLIC], _CALLER), "goto admit"),
        *_then([*_private(_CALLER[0]), "fib saddr type local"], refuse),
        *_then(_matches([rule for rule in inbound if rule.host == PUBLIC], _CALLER), "goto admit"),
        refuse,
    ]


def _redirects(rules: Rules) -> list[str]:
    """DNS goes to the edge, as does TCP that only a name rule could allow."""
    network = rules.network
    ports = [*rule.service[1] for rule in network.allow if rule.is_name]
    # Only a flow's first packet comes here. Conntrack would take up one that had no SYN, and so was never counted.
    redirects = [] if rules.observes else ["tcp flags & (syn | ack) != syn goto refuse_out"]
    redirects.append("meta l4proto { 6, 17 } th dport 53 goto edge_dns")
    redirects.append("tcp dport 80 jump edge_web")
    if ports and not rules.observes:
        by_address = _matches([*network.allow_private, *network.address_rules], _PACKET)
        left_alone = [*_private(_PACKET[0]), _NODE, *by_address]
        redirects += [*_then(left_alone, "return"), f"tcp dport {_ports(ports)} goto edge_relay"]
    return redirects


def _shortcuts(rules: Rules, version: int, direction: str) -> list[str]:
    """What `_outbound` would admit, for the commonest packets, in a few look-ups on the packet's own header."""
    ip, outward = FAMILIES[version], direction == "original"
    fields = _PACKET if outward else ("{ip} saddr", "th sport")
    remote = fields[0].format(ip=ip)
    start, verdict = (
        (f"meta priority {STAMP_UNJUDGED}", f"meta pkttype set host meta priority set {STAMP_PUBLIC} accept")
        if outward
        else ("meta l4proto 6", f"meta priority set {STAMP_ASKED} accept")
    )
    # A shortcut cannot tell the node's own public addresses, so it serves only where none of them could be open.
    opened = [rule.network for rule in rules.network.allow_private if rule.network]
    usable = not rules.observes and all(map(addresses.is_wholly_private, opened))
    allowed = [rule for rule in rules.network.address_rules if usable and rule.covers("tcp", None)]
    public = f"{remote} != @private{version} {remote} != @held{version}"
    return [
        *(
            f"{start} ct direction {direction} ct status ! dnat {match} {public} {verdict}"
            for match in _matches(allowed, fields)
            if match.startswith(remote)
        ),
        f"ct status dnat jump relayed_{direction}",
    ]


def policy_chains(rules: Rules, number: int, metadata: frozenset[Address]) -> dict[str, list[str]]:
    """Each chain comes after those that it jumps to."""
    chains = {"out": _outbound(rules, metadata), "in": _inbound(rules), "nat": _redirects(rules)}
    for version in FAMILIES:
        chains[f"from{version}"] = [
            *_shortcuts(rules, version, "original"),
            f"ct direction original jump out_{number}",
            f"ct direction reply jump in_{number}",
            # A packet's type can be set only in prerouting, and those chains serve other hooks too.
            f"meta priority {STAMP_ADMITTED} {_UNSEAL}",
            "drop",
        ]
        # What has no direction stays unstamped: the link's filter answers neighbour discovery, and drops the rest.
        chains[f"to{version}"] = [
            *_shortcuts(rules, version, "reply"),
            f"ct direction reply goto out_{number}",
            f"ct direction original goto in_{number}",
        ]
    return {f"{name}_{number}": chains[name] for name in reversed(POLICY_CHAINS)}


def edge_chains(endpoints: Iterable[EdgeEndpoint], upstreams: Iterable[tuple[Address, int]]) -> dict[str, list[str]]:
    names = ("edge_dns", "edge_relay", "edge_web", "if_edge", "relayed_original", "relayed_reply", "guard_edge")
    chains: dict[str, list[str]] = {name: [] for name in names}
    chains["to_upstreams"] = [
        f"{FAMILIES[each.version]} daddr {each} tcp dport {port} accept" for each, port in upstreams
    ]
    for edge in endpoints:
        version, ip = edge.address.version, FAMILIES[edge.address.version]
        host = f"[{edge.address}]" if version == 6 else str(edge.address)
        for chain, protocol, port in (
            ("edge_dns", 17, edge.dns_udp),
            ("edge_dns", 6, edge.dns_tcp),
            ("edge_relay", 6, edge.relay),
            ("edge_web", 6, edge.web),
        ):
            match = f"{ip} daddr {edge.address}" if chain == "edge_web" else f"meta nfproto ipv{version}"
            chains[chain].append(f"{match} meta l4proto {protocol} dnat {ip} to {host}:{port}")
            chains["if_edge"].append(
                f"ct reply {ip} saddr {edge.address} ct protocol {protocol} {_WITH_PORTS} "
                f"ct reply proto-src {port} goto admit_edge"
            )
        busy = _set((edge.relay, edge.web))
        chains["relayed_original"].append(
            f"{ip} daddr {edge.address} tcp dport {busy} tcp flags ! syn meta priority {STAMP_UNJUDGED} {_UNSEAL}"
        )
        chains["relayed_reply"].append(
            f"{ip} saddr {edge.address} tcp sport {busy} meta priority set {STAMP_ASKED} accept"
        )
        chains["guard_edge"].append(f"{ip} daddr {edge.address} {ip} saddr != @held{version} drop")
    return chains


def _sets(metadata: frozenset[Address]) -> Iterator[str]:
    for version, private in ((4, addresses.PRIVATE_V4), (6, addresses.PRIVATE_V6)):
        # Not `type ipv4_addr`: as libnftables 1.1.2 and later write that, it crashes any older `nft` on the node.
        address = f"typeof {FAMILIES[version]} saddr"
        own_metadata = sorted(str(each) for each in metadata if each.version == version)
        closed: list[Any] = [*private, *map(ip_network, own_metadata)]
        ranges = _set(collapse_addresses(closed))
        yield f"set private{version} {{ {address}; flags interval; elements = {ranges} }}"
        yield f"set metadata{version} {{ {address}; elements = {_set(own_metadata)} }}"
        yield f"set held{version} {{ {address}; }}"
        yield f"set tags{version} {{ typeof meta priority; }}"
        yield f"map sources{version} {{ typeof meta priority : {FAMILIES[version]} saddr; }}"
        yield from (f"map {name}{version} {{ {address} : verdict; }}" for name in ("from", "to", "nat"))
        for name in ("denial_rate", "edge_rate"):
            yield f"set {name}{version} {{ {address}; flags dynamic, timeout; timeout 10s; size 65535; }}"
        for direction in DENIAL_KEYS:
            yield f"set unlisted_{direction}{version} {{ {address}; flags dynamic; counter; size 65535; }}"
            key = f"ipv{version}_addr . ipv{version}_addr . inet_proto . inet_service"
            yield f"set denied_{direction}{version} {{ type {key}; flags dynamic; counter; size 4096; }}"


def _verdict_chains() -> dict[str, list[str]]:
    over_rate = f"update @edge_rate{{v}} {{ {{ip}} saddr limit rate over {_EDGE_REQUESTS} }} drop"
    chains = {
        "admit": [
            f"meta priority {STAMP_UNJUDGED} meta priority set {STAMP_ADMITTED} return",
            "ip ttl 0 ip ttl set 64 meta priority set 0 accept",
            "ip6 hoplimit 0 ip6 hoplimit set 64 meta priority set 0 accept",
            f"ct direction reply meta priority set {STAMP_ASKED} accept",
            f"meta priority set {STAMP_UNASKED} accept",
        ],
        "admit_edge": [
            *_each_family(f"ct direction original meta l4proto 17 {over_rate}"),
            *_each_family(f"ct direction original tcp flags & syn == syn {over_rate}"),
            "goto admit",
        ],
        "refuse": [
            # br_netfilter sends a reset past the hook that would undo the DNAT, so the caller would not know it.
            'ct status dnat meta iifkind "bridge" reject with icmpx admin-prohibited',
            "meta l4proto 6 reject with tcp reset",
            "reject with icmpx admin-prohibited",
        ],
    }
    for direction, key in DENIAL_KEYS.items():
        sandbox = key.partition(" . ")[0]
        chains[f"note_{direction}"] = [
            *_each_family(f"{_WITH_PORTS} {key} @denied_{direction}{{v}} return"),
            *_each_family(
                f"{_WITH_PORTS} update @denial_rate{{v}} {{ {sandbox} limit rate {_NEW_DENIALS} }} "
                f"add @denied_{direction}{{v}} {{ {key} }} return"
            ),
            *_each_family(f"add @unlisted_{direction}{{v}} {{ {sandbox} }}"),
        ]
        chains[f"refuse_{direction}"] = [f"jump note_{direction}", "goto refuse"]
        chains[f"observe_{direction}"] = [f"ct status & confirmed == 0 jump note_{direction}", "goto admit"]
    return chains


def _hooks(pool: Pool, edge_uid: int) -> dict[str, list[str]]:
    to_sandbox = _each_family("{ip} daddr vmap @to{v}")
    return {
        # Undo the link filter's seal, ahead of conntrack. The hop limit stays at zero until a verdict admits
        # the packet, so it cannot be forwarded even if this table is deleted under it.
        "unseal": [
            *(
                f"meta nfproto ipv{version} meta priority @tags{version} {ip} daddr set {ip} saddr "
                f"{ip} saddr set meta priority map @sources{version} "
                f"{ip} {'ttl' if version == 4 else 'hoplimit'} set 0 meta pkttype set host accept"
                for version, ip in FAMILIES.items()
            ),
        ],
        "arrivals": [
            "type filter hook prerouting priority -500",
            f"meta priority {STAMP_UNJUDGED} accept",
            "iif 1 accept",
            "meta priority != 0 jump unseal",
            *_each_family("{ip} saddr @held{v} drop"),
        ],
        "to_edge": ["type nat hook prerouting priority -110", *_each_family("{ip} saddr vmap @nat{v}")],
        # After every table's DNAT and before routing, so a refusal needs no route and no forwarding.
        "from_sandbox": [
            "type filter hook prerouting priority -90",
            "iif 1 accept",
            *_each_family("{ip} saddr vmap @from{v}"),
        ],
        "input": [
            "type filter hook input priority -10",
            "iif 1 accept",
            # A shortcut took it for public, and routing has found that it is the node's.
            f"meta priority {STAMP_PUBLIC} goto refuse_out",
            "jump guard_edge",
        ],
        "forward": ["type filter hook forward priority -10", *to_sandbox],
        "from_edge": [
            "ct state established accept",
            "meta l4proto { 6, 17 } th dport 53 accept",
            "jump to_upstreams",
            *_then([*_private(_PACKET[0]), _NODE], "goto refuse"),
        ],
        "output": [
            "type filter hook output priority -10",
            f"meta skuid {edge_uid} ct direction original jump from_edge",
            f"meta skuid {edge_uid} jump relayed_reply",
            *_each_family("{ip} daddr @held{v} ct state related meta priority set " + f"{STAMP_ASKED} accept"),
            # A reset for a flow that has just lost its rule.
            *_each_family("{ip} daddr @held{v} tcp flags & rst == rst accept"),
            *to_sandbox,
        ],
        "launched": [
            "type nat hook postrouting priority 90",
            f"ip saddr {pool.ipv4} ip saddr @held4 ip daddr != {pool.ipv4} masquerade",
            f"ip6 saddr {pool.ipv6} ip6 saddr @held6 ip6 daddr != {pool.ipv6} masquerade",
        ],
    }


def chains_text(table: str, chains: dict[str, list[str]]) -> str:
    bodies = (
        "chain " + name + " {\n" + "".join(f"{rule}\n" for rule in rules) + "}\n" for name, rules in chains.items()
    )
    return f"table inet {table} {{\n{''.join(bodies)}}}\n"


def empty_table(table: str, metadata: frozenset[Address], pool: Pool, edge_uid: int) -> str:
    """The table with no sandbox and no edge in it."""
    sets = "\n".join(_sets(metadata))
    chains = _verdict_chains() | edge_chains((), ()) | _hooks(pool, edge_uid)
    return f"table inet {table} {{\n{sets}\n}}\n{chains_text(table, chains)}"
