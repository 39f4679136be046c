"""libnftables. One context stays open, as closing its socket stalls for an RCU grace period."""

import ctypes
import json
import socket
import struct
from typing import Any

from quotad.syscalls import load_library

_OUTPUT_JSON = 1 << 4
_OUTPUT_NUMERIC_PROTOCOL = 1 << 7
NETLINK_NETFILTER = 12
_GET_ELEMENT, _ELEMENT, _REQUEST, _INET, _NESTED = 10 << 8 | 13, 10 << 8 | 12, 1, 1, 0x8000


def _attribute(kind: int, content: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(content), kind) + content + bytes(-len(content) % 4)


class NftablesError(OSError):
    pass


class Nftables:
    def __init__(self) -> None:
        self._library = library = load_library("libnftables.so.1")
        library.nft_ctx_new.restype = ctypes.c_void_p
        library.nft_ctx_get_output_buffer.restype = library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._context = ctypes.c_void_p(library.nft_ctx_new(0))
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
        library.nft_ctx_buffer_output(self._context)
        library.nft_ctx_buffer_error(self._context)
        library.nft_ctx_output_set_flags(self._context, _OUTPUT_JSON | _OUTPUT_NUMERIC_PROTOCOL)

    def run(self, commands: str) -> bytes:
        """Run commands as one transaction."""
        failed = self._library.nft_run_cmd_from_buffer(self._context, commands.encode())
        output: bytes = self._library.nft_ctx_get_output_buffer(self._context)
        complaint = self._library.nft_ctx_get_error_buffer(self._context)
        if failed:
            raise NftablesError(f"nftables refused a change: {complaint.decode()[:1000].strip()}")
        return output

    def elements(self, table: str, name: str) -> list[Any]:
        listing = json.loads(self.run(f"list set inet {table} {name}"))["nftables"]
        return [element for item in listing for element in item.get("set", {}).get("elem", ())]

    def has_element(self, table: str, name: str, key: bytes) -> bool:
        """Asked of the kernel directly: libnftables would first fetch every element of every set."""
        element = _attribute(1 | _NESTED, _attribute(1 | _NESTED, _attribute(1, key)))
        body = bytes((_INET, 0, 0, 0)) + _attribute(1, table.encode() + b"\0") + _attribute(2, name.encode() + b"\0")
        body += _attribute(3 | _NESTED, element)
        self._socket.send(struct.pack("=IHHII", 16 + len(body), _GET_ELEMENT, _REQUEST, 0, 0) + body)
        return bool(struct.unpack_from("=H", self._socket.recv(1 << 16), 4)[0] == _ELEMENT)

    def delete_table(self, table: str) -> None:
        self.run(f"add table inet {table}\ndelete table inet {table}")
