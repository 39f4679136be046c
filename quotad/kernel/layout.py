"""The structs of bpf/layout.h, and the constants that the programs and the firewall share."""

from ctypes import Structure, c_uint8, c_uint16, c_uint32, c_uint64

LAYOUT_VERSION = 1

MAX_ACCOUNTS = 4096
MAX_LINKS = 8192
MAX_FLOWS = 65536
ADDRESSES_PER_LINK = 8
NO_LIMIT = 2**64 - 1

PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmp"}

# The programs and nftables write these into a packet's priority, which does not survive the crossing of a veth.
STAMP_ASKED = 0x7164_0001
STAMP_UNASKED = 0x7164_0002
STAMP_ANSWER = 0x7164_0003
STAMP_UNJUDGED = 0x7164_0004
STAMP_ADMITTED = 0x7164_0005
# This one stays on the packet, so its low bits, by which queues choose a band, are zero.
STAMP_PUBLIC = 0x7164_0010

_Mac = c_uint8 * 6
_Addresses = c_uint8 * (16 * ADDRESSES_PER_LINK)


class Budget(Structure):
    _fields_ = (("used", c_uint64), ("limit", c_uint64), ("ring_at", c_uint64), ("stopped_at", c_uint64))


class Account(Structure):
    _fields_ = (("owner", c_uint64), ("cut", c_uint32), ("needs_lease", c_uint32), ("budgets", Budget * 3))


class Counter(Structure):
    _fields_ = (("count", c_uint64), ("ring_at", c_uint64))


class Activity(Structure):
    _fields_ = (
        ("owner", c_uint64),
        ("scan_window", c_uint64),
        ("listing_since", c_uint64),
        ("listed", c_uint32),
        ("account", c_uint32),
        ("counters", Counter * 4),
    )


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
        ("padding", c_uint8 * 2),
        ("activity", c_uint32),
        ("addresses", _Addresses),
        ("dead_ends", _Addresses),
    )


class FlowKey(Structure):
    _fields_ = (
        ("remote", c_uint8 * 16),
        ("tag", c_uint32),
        ("local_port", c_uint16),
        ("remote_port", c_uint16),
        ("protocol", c_uint32),
    )


class Destination(Structure):
    _fields_ = (("dialled_at", c_uint64), ("connections", c_uint64), ("bytes_sent", c_uint64))


class Bell(Structure):
    _fields_ = (("at", c_uint64), ("account", c_uint64))
