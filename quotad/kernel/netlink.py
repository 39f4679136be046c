"""Asking the kernel over netlink. pyroute2 encodes and decodes, on a plain socket.

Its own sockets each run an event loop, which takes longer than the request does, under the interpreter's lock.
"""

import errno
import functools
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

ROUTE, NETFILTER = 0, 12
HEADER = struct.Struct("=IHHII")
DUMP, CREATE, REPLACE = 0x300, 0x600, 0x500
_REQUEST, _ACKNOWLEDGE, _INTERRUPTED = 1, 4, 0x10
_LAST_KINDS = (2, 3)  # NLMSG_ERROR, which with a code of zero acknowledges, and NLMSG_DONE
_DUMP_TRIES = 10


def nested(**attributes: object) -> dict[str, Any]:
    return {"attrs": list(attributes.items())}


class Netlink:
    """It stays in the network namespace where it was opened. Failures are OSErrors."""

    def __init__(self, protocol: int) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self.close = self._socket.close

    def _replies(self) -> Iterator[tuple[int, int, bytes]]:
        while True:
            datagram, start = self._socket.recv(1 << 15), 0
            while start < len(datagram):
                length, kind, flags, _, _ = HEADER.unpack_from(datagram, start)
                yield kind, flags, datagram[start : start + length]
                start += length + -length % 4

    def exchange(self, kind: int, flags: int, body: bytes, keep: Callable[[bytes], object] = bool) -> list[bytes]:
        """The replies, each with its header. A dump is made again if what it lists changed under it."""
        flags |= _REQUEST | (0 if flags == DUMP else _ACKNOWLEDGE)
        for _ in range(_DUMP_TRIES):
            self._socket.send(HEADER.pack(HEADER.size + len(body), kind, flags, 0, 0) + body)
            found, all_flags = [], 0
            for reply_kind, reply_flags, reply in self._replies():
                all_flags |= reply_flags
                if reply_kind in _LAST_KINDS:
                    break
                found += [reply] if keep(reply) else []
            if code := -struct.unpack_from("=i", reply, HEADER.size)[0]:
                raise OSError(code, os.strerror(code))
            if not all_flags & _INTERRUPTED:
                return found
        raise OSError(errno.EAGAIN, "the kernel's list keeps changing")

    def ask(self, codec: Any, kind: int, flags: int = 0, /, keep: Any = bool, **values: object) -> list[Any]:
        """Names in capitals are attributes, and the others are fields."""
        message = codec()
        for name, value in values.items():
            if name.isupper():
                message["attrs"].append((name, value))
            else:
                message[name] = value
        message.encode()
        replies = [codec(each) for each in self.exchange(kind, flags, bytes(message.data[HEADER.size :]), keep)]
        for reply in replies:
            reply.decode()
        return replies


@functools.cache
def _socket_of(_thread: int, protocol: int) -> Netlink:
    return Netlink(protocol)


def on_node(protocol: int = ROUTE) -> Netlink:
    """This thread's socket in the node's namespace."""
    return _socket_of(threading.get_ident(), protocol)
