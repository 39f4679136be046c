"""The requests about links, addresses, routes and neighbours that quotad makes, in one network namespace."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg
from pyroute2.netlink.rtnl.ndmsg import ndmsg
from pyroute2.netlink.rtnl.nsidmsg import nsidmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg
from pyroute2.netlink.rtnl.tcmsg import tcmsg

from quotad import syscalls
from quotad.kernel import netlink
from quotad.kernel.netlink import CREATE, DUMP, Netlink, nested
from quotad.policy.addresses import Address, family_of

LOOPBACK, UNICAST = 1, 1
# Each kind of request is one of these, plus one of the next.
_LINK, _ADDRESS, _ROUTE, _NEIGHBOUR, _FILTER, _NAMESPACE_ID = 16, 20, 24, 28, 44, 88
_NEW, _DELETE, _GET = 0, 1, 2
_UP = {"flags": 1, "change": 1}
_NO_STATISTICS = 1 << 3
_MAIN_TABLE, _LOCAL_TABLE, _LOCAL, _STATIC, _SCOPE_HOST = 254, 255, 2, 4, 254
_ONLINK, _NO_DUPLICATE_CHECK, _PERMANENT, _AS_IN_THE_TABLE = 4, 2, 0x80, 0x2000
_CLSACT_INGRESS = 0xFFFF_FFF2
_NO_ID = 2**32 - 1


def _to(address: Address) -> dict[str, Any]:
    return {"family": family_of(address), "dst_len": address.max_prefixlen, "RTA_DST": str(address)}


class Routing:
    def __init__(self, connection: Netlink) -> None:
        self._ask = connection.ask

    def link(self, index: int = 0, name: str | None = None) -> Any:
        named: dict[str, Any] = {"IFLA_IFNAME": name} if name else {}
        return self._ask(ifinfmsg, _LINK + _GET, index=index, IFLA_EXT_MASK=_NO_STATISTICS, **named)[0]

    def links(self) -> list[Any]:
        return self._ask(ifinfmsg, _LINK + _GET, DUMP, IFLA_EXT_MASK=_NO_STATISTICS)

    def add_veth(self, name: str, mac: str, peer_name: str, peer_mac: str, peer_namespace: int) -> None:
        peer = nested(IFLA_IFNAME=peer_name, IFLA_ADDRESS=peer_mac, IFLA_NET_NS_FD=peer_namespace)
        kind = nested(IFLA_INFO_KIND="veth", IFLA_INFO_DATA=nested(VETH_INFO_PEER=peer))
        self._ask(ifinfmsg, _LINK + _NEW, CREATE, IFLA_IFNAME=name, IFLA_ADDRESS=mac, IFLA_LINKINFO=kind, **_UP)

    def is_up(self, index: int) -> bool:
        return bool(self.link(index)["flags"] & _UP["flags"])

    def set_up(self, index: int) -> None:
        self._ask(ifinfmsg, _LINK + _NEW, index=index, **_UP)

    def delete_link(self, index: int) -> None:
        self._ask(ifinfmsg, _LINK + _DELETE, index=index)

    def addresses(self) -> list[Any]:
        return self._ask(ifaddrmsg, _ADDRESS + _GET, DUMP)

    def add_address(self, index: int, address: Address) -> None:
        own = {"family": family_of(address), "prefixlen": address.max_prefixlen, "IFA_LOCAL": str(address)}
        self._ask(ifaddrmsg, _ADDRESS + _NEW, CREATE, index=index, flags=_NO_DUPLICATE_CHECK, **own)

    def route_to(self, address: Address) -> Any:
        return self._ask(rtmsg, _ROUTE + _GET, flags=_AS_IN_THE_TABLE, **_to(address))[0]

    def source_towards(self, address: Address) -> str | None:
        """For IPv6 the kernel looks at every link."""
        return self._ask(rtmsg, _ROUTE + _GET, **_to(address))[0].get("RTA_PREFSRC") or None

    def _add_route(self, index: int, **route: Any) -> None:
        self._ask(rtmsg, _ROUTE + _NEW, CREATE, table=_MAIN_TABLE, proto=_STATIC, type=UNICAST, RTA_OIF=index, **route)

    def add_route(self, index: int, address: Address) -> None:
        self._add_route(index, **_to(address))

    def add_default_route(self, index: int, gateway: Address) -> None:
        self._add_route(index, family=family_of(gateway), flags=_ONLINK, RTA_GATEWAY=str(gateway))

    def _local_route(self, kind: int, flags: int, address: Address) -> None:
        place = {"table": _LOCAL_TABLE, "scope": _SCOPE_HOST * (address.version == 4), "RTA_OIF": LOOPBACK}
        self._ask(rtmsg, _ROUTE + kind, flags, proto=_STATIC, type=_LOCAL, **place, **_to(address))

    def add_local_route(self, address: Address, *, exclusive: bool) -> None:
        self._local_route(_NEW, CREATE if exclusive else netlink.REPLACE, address)

    def delete_local_route(self, address: Address) -> None:
        self._local_route(_DELETE, 0, address)

    def add_neighbour(self, index: int, address: Address, mac: str) -> None:
        entry = {"family": family_of(address), "NDA_DST": str(address), "NDA_LLADDR": mac}
        self._ask(ndmsg, _NEIGHBOUR + _NEW, CREATE, ifindex=index, state=_PERMANENT, **entry)

    def delete_neighbour(self, index: int, address: Address) -> None:
        self._ask(ndmsg, _NEIGHBOUR + _DELETE, ifindex=index, family=family_of(address), NDA_DST=str(address))

    def ingress_filters(self, index: int) -> list[Any]:
        return self._ask(tcmsg, _FILTER + _GET, DUMP, index=index, parent=_CLSACT_INGRESS)

    def id_of(self, namespace: int) -> int:
        """The number by which links here name another namespace. One that has none yet is given one."""
        while (found := self._ask(nsidmsg, _NAMESPACE_ID + _GET, NETNSA_FD=namespace)[0].get("NETNSA_NSID")) == _NO_ID:
            with suppress(FileExistsError):
                self._ask(nsidmsg, _NAMESPACE_ID + _NEW, NETNSA_FD=namespace, NETNSA_NSID=_NO_ID)
        return int(found)


def on_node() -> Routing:
    return Routing(netlink.on_node())


@contextmanager
def inside(namespace: int) -> Iterator[Routing]:
    """This thread is in the namespace too."""
    with syscalls.inside_network(namespace), closing(Netlink(netlink.ROUTE)) as connection:
        yield Routing(connection)
