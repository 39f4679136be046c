"""libnftables. One context stays open, as closing its socket stalls for an RCU grace period."""

import ctypes
import json
import struct
from contextlib import suppress
from typing import Any

from quotad.kernel import netlink
from quotad.syscalls import load_library

_OUTPUT_JSON = 1 << 4
_OUTPUT_NUMERIC_PROTOCOL = 1 << 7
_GET_ELEMENTS, _INET, _NESTED = 10 << 8 | 13, 1, 0x8000


def _attribute(kind: int, content: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(content), kind) + content + bytes(-len(content) % 4)


def _naming(table: str, name: str) -> bytes:
    return bytes((_INET, 0, 0, 0)) + _attribute(1, table.encode() + b"\0") + _attribute(2, name.encode() + b"\0")


class NftablesError(OSError):
    pass


class Nftables:
    def __init__(self) -> None:
        self._library = library = load_library("libnftables.so.1")
        library.nft_ctx_new.restype = ctypes.c_void_p
        library.nft_ctx_get_output_buffer.restype = library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._context = ctypes.c_void_p(library.nft_ctx_new(0))
        self._kernel = netlink.Netlink(netlink.NETFILTER)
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
        about = _naming(table, name)
        # Most are empty, which the kernel says ten times as quickly.
        with suppress(FileNotFoundError):
            pages = self._kernel.exchange(_GET_ELEMENTS, netlink.DUMP, about)
            if all(len(page) <= netlink.HEADER.size + len(about + _attribute(3, b"")) for page in pages):
                return []
        listing = json.loads(self.run(f"list set inet {table} {name}"))["nftables"]
        return [element for item in listing for element in item.get("set", {}).get("elem", ())]

    def has_element(self, table: str, name: str, key: bytes) -> bool:
        """Asked of the kernel directly: libnftables would first fetch every element of every set."""
        element = _attribute(1 | _NESTED, _attribute(1 | _NESTED, _attribute(1, key)))
        with suppress(OSError):
            return bool(
                self._kernel.exchange(_GET_ELEMENTS, 0, _naming(table, name) + _attribute(3 | _NESTED, element))
            )
        return False

    def delete_table(self, table: str) -> None:
        self.run(f"add table inet {table}\ndelete table inet {table}")
