"""Forgetting a sandbox's flows, so that the next holder of its address inherits none."""

import errno
from collections.abc import Collection
from contextlib import closing
from socket import AF_INET, AF_INET6
from typing import Any

from pyroute2 import Conntrack, NetlinkError
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

from quotad.policy.addresses import Address

# Each dump walks all the kernel's buckets, and a filter takes two for an address: as slow as parsing this many.
_FLOWS_PER_ADDRESS = 100


def _flows_of(table: Any, family: int, addresses: set[str]) -> list[Any]:
    if not (count := table.count()):
        return []
    if count < len(addresses) * _FLOWS_PER_ADDRESS:
        return [each for each in table.dump_entries() if {each.tuple_orig.saddr, each.tuple_reply.saddr} & addresses]
    return [
        entry
        for address in addresses
        for direction in ("tuple_orig", "tuple_reply")
        for entry in table.dump_entries(**{direction: NFCTAttrTuple(family, saddr=address)})
    ]


def forget_flows(addresses: Collection[Address]) -> None:
    for version in {address.version for address in addresses}:
        family = AF_INET if version == 4 else AF_INET6
        with closing(Conntrack(nfgen_family=family)) as table:
            for entry in _flows_of(table, family, {str(each) for each in addresses if each.version == version}):
                try:
                    table.entry("del", tuple_orig=entry.tuple_orig)
                except NetlinkError as error:
                    if error.code != errno.ENOENT:
                        raise
