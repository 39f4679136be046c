"""The kernel's notices of changed links, filters and rules.

Every container start on the node produces some, so they are sorted here by their fixed headers alone.
"""

import errno
import socket
import struct
from collections.abc import Iterator

from quotad.kernel.netlink import HEADER, NETFILTER, ROUTE
from quotad.syscalls import SO_RCVBUFFORCE

_LINK_AND_TC_GROUPS = 0x1 | 0x8
_NFTABLES_GROUP = 1 << 6
_LINK_CHANGES = {16, 17, 37, 44, 45}  # RTM_NEWLINK, DELLINK, DELQDISC, NEWTFILTER, DELTFILTER


class Overflow(Exception):
    """Notices were lost, so anything may have changed."""


class _Notices:
    def __init__(self, protocol: int, groups: int) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        self.socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
        self.socket.bind((0, groups))

    def _datagrams(self) -> Iterator[bytes]:
        while True:
            try:
                yield self.socket.recv(1 << 16)
            except BlockingIOError:
                return
            except OSError as error:
                raise Overflow if error.errno == errno.ENOBUFS else error from None


class LinkNotices(_Notices):
    def __init__(self) -> None:
        super().__init__(ROUTE, _LINK_AND_TC_GROUPS)

    def changed(self) -> set[int]:
        """The indexes of the links that changed. Link and tc messages keep theirs in the same place."""
        return {
            struct.unpack_from("=i", datagram, HEADER.size + 4)[0]
            for datagram in self._datagrams()
            if HEADER.unpack_from(datagram)[1] in _LINK_CHANGES
        }


class RuleNotices(_Notices):
    def __init__(self) -> None:
        super().__init__(NETFILTER, _NFTABLES_GROUP)

    def editors(self, table: str) -> set[int]:
        """The netlink ports of whoever changed a table. One datagram has one sender's changes."""
        name = table.encode() + b"\0"
        return {HEADER.unpack_from(datagram)[4] for datagram in self._datagrams() if name in datagram}
