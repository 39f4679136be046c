"""Forgetting a sandbox's flows, so that the next holder of its address inherits none."""

import errno
from collections.abc import Iterable
from contextlib import closing
from socket import AF_INET, AF_INET6

from pyroute2 import Conntrack, NetlinkError
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

from quotad.policy.addresses import Address


def forget_flows(addresses: Iterable[Address]) -> None:
    for address in addresses:
        family = AF_INET if address.version == 4 else AF_INET6
        with closing(Conntrack(nfgen_family=family)) as table:
            for direction in ("tuple_orig", "tuple_reply"):
                for entry in list(table.dump_entries(**{direction: NFCTAttrTuple(family, saddr=str(address))})):
                    try:
                        table.entry("del", tuple_orig=entry.tuple_orig)
                    except NetlinkError as error:
                        if error.code != errno.ENOENT:
                            raise
