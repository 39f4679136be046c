"""The addresses that quotad hands out: to the sandboxes of `quotad run`, and to its edge.

Several daemons may share a node, so the kernel is the allocator: a slot is taken by whoever first creates
the link or the route that is named after it.
"""

import errno
import os
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from socket import if_nametoindex
from typing import Any

from pyroute2 import NetlinkError

from quotad import syscalls
from quotad.errors import Refused
from quotad.kernel.links import Link, family_of, host_side, node_routes, routes_inside
from quotad.policy.addresses import Address

_LOOPBACK = 1
_LOCAL_TABLE = 255
_ONLINK = 4
_NO_DUPLICATE_CHECK = 2
_PERMANENT = 0x80
_TRIES = 64


def _sysctl(name: str) -> str | None:
    path = Path("/proc/sys/net", name)
    return path.read_text().strip() if path.exists() else None


def forwards(version: int) -> bool:
    return _sysctl("ipv4/ip_forward" if version == 4 else "ipv6/conf/all/forwarding") == "1"


def _local_route(command: str, address: Address) -> None:
    scope = {"scope": "host"} if address.version == 4 else {}
    route = {"dst": str(address), "dst_len": address.max_prefixlen, "family": family_of(address)}
    node_routes().route(command, **route, **scope, type="local", table=_LOCAL_TABLE, oif=_LOOPBACK)


def _unless_gone(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    try:
        call(*arguments, **keywords)
    except NetlinkError as error:
        if error.code not in (errno.ENODEV, errno.ESRCH, errno.ENOENT):
            raise


def delete_link(ifindex: int) -> None:
    _unless_gone(node_routes().link, "del", index=ifindex)


def keep_edge_addresses(addresses: Iterable[Address]) -> None:
    for address in addresses:
        _local_route("replace", address)


def release_edge_addresses(addresses: Iterable[Address]) -> None:
    for address in addresses:
        _unless_gone(_local_route, "del", address)


def _random_mac() -> str:
    return (b"\x02" + secrets.token_bytes(5)).hex(":")


@dataclass(frozen=True)
class Pool:
    ipv4: IPv4Network
    ipv6: IPv6Network

    def _addresses(self, slot: int, with_ipv6: bool) -> tuple[Address, ...]:
        return (self.ipv4[slot], self.ipv6[slot]) if with_ipv6 else (self.ipv4[slot],)

    @property
    def gateway(self) -> Address:
        """No interface has this address: the link's filter answers for it."""
        return self.ipv4[1]

    def _claim(self, slots: range, take: Callable[[int], object]) -> int:
        for _ in range(_TRIES):
            slot = secrets.choice(slots)
            try:
                take(slot)
            except NetlinkError as error:
                if error.code != errno.EEXIST:
                    raise
            else:
                return slot
        raise Refused(f"{self.ipv4} has no free address; set QUOTAD_POOL_IPV4 to a larger range")

    def claim_edge_addresses(self) -> tuple[Address, ...]:
        """Local routes rather than addresses, so that the node never picks one as a source."""
        slot = self._claim(range(2, self.ipv4.num_addresses // 16), lambda slot: _local_route("add", self.ipv4[slot]))
        addresses = self._addresses(slot, _sysctl("ipv6/conf/lo/disable_ipv6") == "0")
        keep_edge_addresses(addresses)
        return addresses

    def connect(self, pid: int) -> Link:
        """Give a process's empty network namespace a routed veth to the node."""
        host_mac, sandbox_mac = _random_mac(), _random_mac()
        node = node_routes()
        with syscalls.opened(f"/proc/{pid}/ns/net") as namespace:
            peer = {"ifname": "eth0", "address": sandbox_mac, "net_ns_fd": namespace}
            slot = self._claim(
                range(self.ipv4.num_addresses // 16, self.ipv4.num_addresses - 1),
                lambda slot: node.link(
                    "add", ifname=f"qd{slot:x}", kind="veth", address=host_mac, state="up", peer=peer
                ),
            )
            side = host_side(ifname=f"qd{slot:x}") or {}
            link = Link(**side, sandbox_mac=sandbox_mac, addresses=self._addresses(slot, forwards(6)))
            try:
                self._configure(link, namespace)
            except (NetlinkError, OSError):
                delete_link(link.ifindex)
                raise
        return link

    def _configure(self, link: Link, namespace: int) -> None:
        gateways = self._addresses(1, with_ipv6=True)
        with routes_inside(namespace) as inside:
            eth0 = if_nametoindex("eth0")
            # In a container it is read-only, and the drill's canaries need no ping.
            if os.access(ping := Path("/proc/sys/net/ipv4/ping_group_range"), os.W_OK):
                ping.write_text("0 2147483647")
            for index in (_LOOPBACK, eth0):
                inside.link("set", index=index, state="up")
            for address, gateway in zip(link.addresses, gateways, strict=False):
                width = address.max_prefixlen
                inside.addr("add", index=eth0, address=str(address), prefixlen=width, flags=_NO_DUPLICATE_CHECK)
                inside.route("add", family=family_of(address), dst_len=0, gateway=str(gateway), oif=eth0, flags=_ONLINK)
                # An IPv6 host cannot ask for a neighbour during its link's first second.
                inside.neigh("add", ifindex=eth0, dst=str(gateway), lladdr=link.host_mac, state=_PERMANENT)
        node = node_routes()
        for address in link.addresses:
            node.route(
                "add",
                dst=str(address),
                dst_len=address.max_prefixlen,
                family=family_of(address),
                oif=link.ifindex,
            )
            node.neigh("add", ifindex=link.ifindex, dst=str(address), lladdr=link.sandbox_mac, state=_PERMANENT)
