"""Finding a sandbox's links, as the node sees them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from quotad import syscalls
from quotad.errors import Refused
from quotad.kernel import routing
from quotad.kernel.layout import ADDRESSES_PER_LINK
from quotad.policy.addresses import Address, parse_address
from quotad.policy.base import IpAddress

_SCOPE_LINK = 253
# Whatever these carry must still leave through one of the sandbox's other links.
_INNER_KINDS = {
    "veth",
    "bridge",
    "dummy",
    "ifb",
    "ipip",
    "sit",
    "gre",
    "gretap",
    "erspan",
    "ip6tnl",
    "ip6gre",
    "vti",
    "vti6",
}


@dataclass(frozen=True, slots=True)
class Link:
    """The host side of a veth or a tap, and who is on the other side."""

    ifindex: int
    name: str
    kind: str
    host_mac: str
    sandbox_mac: str
    addresses: tuple[IpAddress, ...]
    bridge: int = 0
    bridge_mac: str = ""
    peer_namespace: int | None = None
    tag: int = 0
    """Marks this link's sealed packets. Given when it is held."""


def addresses_of(links: Iterable[Link]) -> list[Address]:
    return [*link.addresses for link in links]


def network_of(pid: int) -> str:
    return f"/proc/{pid}/ns/net"


def shares_node_network(pid: int) -> bool:
    return os.path.samefile(network_of(pid), "/proc/thread-self/ns/net")  # noqa: PTH121


def _kind(message: Any) -> str:
    return str(message.get(("linkinfo", "kind")) or "device")


def host_side(index: int = 0, name: str | None = None) -> dict[str, Any] | None:
    """The fields of a Link that the node controls. None if there is no such link."""
    try:
        message = routing.on_node().link(index, name)
        master = routing.on_node().link(bridge) if (bridge := message.get("master") or 0) else None
    except OSError:
        return None
    return {
        "ifindex": message["index"],
        "name": message.get("ifname"),
        "kind": _kind(message) if master is None or _kind(master) == "bridge" else f"{_kind(master)} port",
        "host_mac": message.get("address") or "",
        "bridge": bridge,
        "bridge_mac": master.get("address") if master else "",
        "peer_namespace": message.get("link_netnsid"),
    }


def forget_neighbours(link: Link) -> None:
    """A held sandbox's own ARP never reaches the node, which would go on using the address's last owner's MAC."""
    for address in link.addresses if link.bridge else ():
        with suppress(OSError):
            routing.on_node().delete_neighbour(link.bridge, address)


def has_carrier(ifindex: int) -> bool:
    return bool(routing.on_node().link(ifindex).get("carrier"))


def has_xdp_program(ifindex: int) -> bool:
    with suppress(OSError):
        return bool(routing.on_node().link(ifindex).get(("xdp", "xdp_attached")))
    return False


def ingress_filters(ifindex: int) -> set[tuple[str, int]]:
    """The kind and handle of each tc filter on what comes in on a link."""
    return {(each.get("kind"), each["handle"]) for each in routing.on_node().ingress_filters(ifindex) if each["handle"]}


def _checked(side: dict[str, Any], sandbox_mac: str, addresses: Sequence[Address]) -> Link:
    link = Link(**side, sandbox_mac=sandbox_mac, addresses=tuple(dict.fromkeys(addresses)))
    if link.kind not in {"veth", "tun"} or not link.host_mac:
        raise Refused(f"{link.name} ({link.kind}) cannot be held; use a veth or a tap, routed or on a Linux bridge")
    if link.kind == "veth" and link.peer_namespace is None:
        raise Refused(f"both ends of {link.name} are on the node; move one into the sandbox first")
    if not 0 < len(link.addresses) <= ADDRESSES_PER_LINK:
        raise Refused(
            f"the sandbox has {len(link.addresses)} addresses on {link.name}, and 1 to {ADDRESSES_PER_LINK} are "
            "needed; attach once its network is up, or give them with --address"
        )
    for address in link.addresses:
        _check_routed_here(link, address)
    return link


def _check_routed_here(link: Link, address: Address) -> None:
    """A sandbox's word for its own address counts only if the node agrees."""
    try:
        route = routing.on_node().route_to(address)
        routed = route["type"] == routing.UNICAST and route.get("oif") == (link.bridge or link.ifindex)
    except OSError:
        routed = False
    if not routed or (link.bridge and route.get("gateway")):
        raise Refused(
            f"the node does not route {address} to {link.name}; add a route to it, or an address on its bridge, "
            "or give the sandbox's real addresses with --address"
        )


def sources_towards(addresses: Iterable[Address]) -> tuple[Address, ...]:
    """The node's own addresses, as its programs would use them to call these."""
    return tuple(map(parse_address, filter(None, map(routing.on_node().source_towards, addresses))))


def named_link(name: str, sandbox_mac: str | None, addresses: Sequence[Address]) -> Link:
    side = host_side(name=name)
    if side is None:
        raise Refused(f"the node has no link named {name!r}; give the host side of the sandbox's veth or tap")
    if sandbox_mac is None:
        raise Refused(f"quotad cannot see who is behind {name}; give the guest's --mac and --address")
    return _checked(side, sandbox_mac, addresses)


def one_in_each_namespace(pids: Iterable[int]) -> list[int]:
    found: dict[int, int] = {}
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            found.setdefault(os.stat(network_of(pid)).st_ino, pid)  # noqa: PTH116
    return list(found.values())


def namespace_id_of(network: str) -> int:
    """The number by which the node's links name a network namespace. One with no link yet is given one."""
    with syscalls.opened(network) as namespace:
        return routing.on_node().id_of(namespace)


def is_empty(network: str) -> bool:
    with syscalls.opened(network) as namespace, routing.inside(namespace) as inside:
        inner = inside.links()
    return all(_far_end(message) is None for message in inner if message["index"] != routing.LOOPBACK)


def links_of(network: str, given: Sequence[Address] = ()) -> list[Link]:
    """Every way out of a network namespace. `given` replaces the addresses that it claims."""
    with syscalls.opened(network) as namespace:
        with routing.inside(namespace) as inside:
            inner, claimed = inside.links(), inside.addresses()
        namespace_id = routing.on_node().id_of(namespace)
    sides = {message["index"]: _far_end(message) for message in inner if message["index"] != routing.LOOPBACK}

    exits = [message for message in inner if sides.get(message["index"]) is not None]
    found = []
    for message in exits:
        side = sides[message["index"]] or {}
        if side.get("peer_namespace") != namespace_id:
            raise Refused(
                f"the sandbox's link {message.get('ifname')!r} ({_kind(message)}) does not end on this node, so "
                "its traffic cannot be held; give it a veth to the node (not slirp, pasta or macvlan)"
            )
        own = [
            parse_address(each.get("local") or each.get("address"))
            for each in claimed
            if each["index"] == message["index"] and each["scope"] < _SCOPE_LINK
        ]
        found.append(_checked(side, message.get("address"), given or own))
    return found


def _far_end(message: Any) -> dict[str, Any] | None:
    """None for a link that leads nowhere by itself; {} for one that leads somewhere unknown."""
    if message.get("link_netnsid") is None:
        return None if _kind(message) in _INNER_KINDS else {}
    return (_kind(message) == "veth" and host_side(index=message.get("link"))) or {}
