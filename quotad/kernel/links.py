"""Finding a sandbox's links, as the node sees them."""

import functools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from socket import AF_INET, AF_INET6
from typing import Any

from pydantic import BaseModel, IPvAnyAddress
from pyroute2 import IPRoute, NetlinkError

from quotad import syscalls
from quotad.errors import Refused
from quotad.kernel.layout import ADDRESSES_PER_LINK
from quotad.policy.addresses import Address, parse_address

_UNICAST_ROUTE = 1
_SCOPE_LINK = 253
_CLSACT_INGRESS = 0xFFFF_FFF2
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


class Link(BaseModel, frozen=True):
    """The host side of a veth or a tap, and who is on the other side."""

    ifindex: int
    name: str
    kind: str
    host_mac: str
    sandbox_mac: str
    addresses: tuple[IPvAnyAddress, ...]
    bridge: int = 0
    bridge_mac: str = ""
    peer_namespace: int | None = None
    tag: int = 0
    """Marks this link's sealed packets. Given when it is held."""


@functools.cache
def _routes_for(_thread: int) -> Any:
    return IPRoute()


def family_of(address: Address) -> int:
    return AF_INET if address.version == 4 else AF_INET6


def addresses_of(links: Iterable[Link]) -> list[Address]:
    return [address for link in links for address in link.addresses]


def node_routes() -> Any:
    """This thread's netlink socket in the node's namespace."""
    return _routes_for(threading.get_ident())


@contextmanager
def routes_inside(namespace: int) -> Iterator[Any]:
    with syscalls.inside_network(namespace), closing(IPRoute()) as routes:
        yield routes


def network_of(pid: int) -> str:
    return f"/proc/{pid}/ns/net"


def shares_node_network(pid: int) -> bool:
    return os.path.samefile(network_of(pid), "/proc/thread-self/ns/net")  # noqa: PTH121


def _kind(message: Any) -> str:
    return str(message.get(("linkinfo", "kind")) or "device")


def host_side(**which: int | str) -> dict[str, Any] | None:
    """The fields of a Link that the node controls, by `index` or `ifname`. None if there is no such link."""
    try:
        (message,) = node_routes().link("get", **which)
        bridge = message.get("master") or 0
        (master,) = node_routes().link("get", index=bridge) if bridge else (None,)
    except NetlinkError:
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
        with suppress(NetlinkError):
            node_routes().neigh("del", ifindex=link.bridge, dst=str(address), family=family_of(address))


def has_carrier(ifindex: int) -> bool:
    (message,) = node_routes().link("get", index=ifindex)
    return bool(message.get("carrier"))


def has_xdp_program(ifindex: int) -> bool:
    with suppress(NetlinkError):
        (message,) = node_routes().link("get", index=ifindex)
        return bool(message.get(("xdp", "xdp_attached")))
    return False


def ingress_filters(ifindex: int) -> set[tuple[str, int]]:
    """The kind and handle of each tc filter on what comes in on a link."""
    messages = node_routes().get_filters(index=ifindex, parent=_CLSACT_INGRESS)
    return {(message.get("kind"), message["handle"]) for message in messages if message["handle"]}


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
        (route,) = node_routes().route("get", dst=str(address))
        routed = route["type"] == _UNICAST_ROUTE and route.get("oif") == (link.bridge or link.ifindex)
    except NetlinkError:
        routed = False
    if not routed or (link.bridge and route.get("gateway")):
        raise Refused(
            f"the node does not route {address} to {link.name}; add a route to it, or an address on its bridge, "
            "or give the sandbox's real addresses with --address"
        )


def sources_towards(addresses: Iterable[Address]) -> tuple[Address, ...]:
    """The node's own addresses, as its programs would use them to call these."""
    routes = [route for address in addresses for route in node_routes().route("get", dst=str(address))]
    return tuple(parse_address(source) for route in routes if (source := route.get("prefsrc")))


def named_link(name: str, sandbox_mac: str | None, addresses: Sequence[Address]) -> Link:
    side = host_side(ifname=name)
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
        if (found := node_routes().get_netnsid(fd=namespace)["nsid"]) in (None, -1, 2**32 - 1):
            node_routes().set_netnsid(fd=namespace)
            found = node_routes().get_netnsid(fd=namespace)["nsid"]
    return int(found)


def links_of(network: str, given: Sequence[Address] = ()) -> list[Link]:
    """Every way out of a network namespace. `given` replaces the addresses that it claims."""
    with syscalls.opened(network) as namespace:
        with routes_inside(namespace) as routes:
            inner, claimed = list(routes.link("dump")), list(routes.addr("dump"))
        sides = {message["index"]: _far_end(message) for message in inner if message["index"] != 1}
    namespace_id = namespace_id_of(network)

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
