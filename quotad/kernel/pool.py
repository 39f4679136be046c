"""The addresses that quotad hands out: to the sandboxes of `quotad run`, and to its edge.

Several daemons may share a node, so the kernel is the allocator: a slot is taken by whoever first creates
the link or the route that is named after it.
"""

import errno
import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from socket import if_nametoindex

from quotad import syscalls
from quotad.errors import Refused
from quotad.kernel import routing
from quotad.kernel.links import Link, host_side, network_of
from quotad.policy.addresses import Address

_TRIES = 64


def _sysctl(name: str) -> str | None:
    path = Path("/proc/sys/net", name)
    return path.read_text().strip() if path.exists() else None


def forwards(version: int) -> bool:
    return _sysctl("ipv4/ip_forward" if version == 4 else "ipv6/conf/all/forwarding") == "1"


def delete_link(ifindex: int) -> None:
    try:
        routing.on_node().delete_link(ifindex)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def require_loopback() -> None:
    if not routing.on_node().is_up(routing.LOOPBACK):
        raise Refused("the loopback link, which carries the edge's addresses, is down; run `ip link set lo up`")


def keep_edge_addresses(addresses: Iterable[Address]) -> None:
    for address in addresses:
        routing.on_node().add_local_route(address, exclusive=False)


def release_edge_addresses(addresses: Iterable[Address]) -> None:
    for address in addresses:
        with suppress(ProcessLookupError, FileNotFoundError):
            routing.on_node().delete_local_route(address)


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
            with suppress(FileExistsError):
                take(slot := secrets.choice(slots))
                return slot
        raise Refused(f"{self.ipv4} has no free address; set QUOTAD_POOL_IPV4 to a larger range")

    def claim_edge_addresses(self) -> tuple[Address, ...]:
        """Local routes rather than addresses, so that the node never picks one as a source."""
        slot = self._claim(
            range(2, self.ipv4.num_addresses // 16),
            lambda slot: routing.on_node().add_local_route(self.ipv4[slot], exclusive=True),
        )
        addresses = self._addresses(slot, _sysctl("ipv6/conf/lo/disable_ipv6") == "0")
        keep_edge_addresses(addresses)
        return addresses

    def connect(self, pid: int) -> Link:
        """Give a process's empty network namespace a routed veth to the node."""
        host_mac, sandbox_mac = _random_mac(), _random_mac()
        with syscalls.opened(network_of(pid)) as namespace:
            slot = self._claim(
                range(self.ipv4.num_addresses // 16, self.ipv4.num_addresses - 1),
                lambda slot: routing.on_node().add_veth(f"qd{slot:x}", host_mac, "eth0", sandbox_mac, namespace),
            )
            side = host_side(name=f"qd{slot:x}") or {}
            link = Link(**side, sandbox_mac=sandbox_mac, addresses=self._addresses(slot, forwards(6)))
            try:
                self._configure(link, namespace)
            except OSError:
                delete_link(link.ifindex)
                raise
        return link

    def _configure(self, link: Link, namespace: int) -> None:
        with routing.inside(namespace) as inside:
            eth0 = if_nametoindex("eth0")
            # In a container it is read-only, and the drill's canaries need no ping.
            if os.access(ping := Path("/proc/sys/net/ipv4/ping_group_range"), os.W_OK):
                ping.write_text("0 2147483647")
            for index in (routing.LOOPBACK, eth0):
                inside.set_up(index)
            for address, gateway in zip(link.addresses, self._addresses(1, with_ipv6=True), strict=False):
                inside.add_address(eth0, address)
                inside.add_default_route(eth0, gateway)
                # An IPv6 host cannot ask for a neighbour during its link's first second.
                inside.add_neighbour(eth0, gateway, link.host_mac)
        for address in link.addresses:
            routing.on_node().add_route(link.ifindex, address)
            routing.on_node().add_neighbour(link.ifindex, address, link.sandbox_mac)
