"""The structs of bpf/layout.h, and the constants that the programs and the firewall share."""

from ctypes import Structure, c_uint8, c_uint32, c_uint64

LAYOUT_VERSION = 1

MAX_ACCOUNTS = 4096
MAX_LINKS = 8192
MAX_FLOWS = 65536
ADDRESSES_PER_LINK = 8
NO_LIMIT = 2**64 - 1

# nftables writes these into a packet's priority, which does not survive the crossing of a veth.
STAMP_ASKED = 0x7164_0001
STAMP_UNASKED = 0x7164_0002
STAMP_ANSWER = 0x7164_0003

_Mac = c_uint8 * 6
_Addresses = c_uint8 * (16 * ADDRESSES_PER_LINK)


class Budget(Structure):
    _fields_ = (("used", c_uint64), ("limit", c_uint64), ("ring_at", c_uint64), ("stopped_at", c_uint64))


class Account(Structure):
    _fields_ = (("owner", c_uint64), ("cut", c_uint32), ("needs_lease", c_uint32), ("budgets", Budget * 3))


class Link(Structure):
    _fields_ = (
        ("bytes_per_second", c_uint64),
        ("busy_until", c_uint64 * 2),
        ("account", c_uint32),
        ("tag", c_uint32),
        ("bridge", c_uint32),
        ("address_count", c_uint32),
        ("host_mac", _Mac),
        ("sandbox_mac", _Mac),
        ("bridge_mac", _Mac),
        ("padding", _Mac),
        ("addresses", _Addresses),
        ("dead_ends", _Addresses),
    )


class Bell(Structure):
    _fields_ = (("at", c_uint64), ("account", c_uint64))
