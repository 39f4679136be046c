"""Forgetting a sandbox's flows, so that the next holder of its address inherits none."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pyroute2.netlink.nfnetlink.nfctsocket import nfct_msg

from quotad.kernel import netlink
from quotad.policy.addresses import Address, parse_address

_GET, _DELETE = 0x101, 0x102


def _source(flow: Any, direction: str) -> Address:
    ends = flow.get_attr(direction).get_attr("CTA_TUPLE_IP")
    return parse_address(ends.get_attr("CTA_IP_V4_SRC") or ends.get_attr("CTA_IP_V6_SRC"))


def forget_flows(addresses: Collection[Address]) -> None:
    """Each call walks the node's whole table, so give many addresses at once."""
    if not addresses:
        return
    table, wanted = netlink.on_node(netlink.NETFILTER), set(addresses)
    needles = [address.packed for address in wanted]

    def mentions_one(reply: bytes) -> bool:
        """Decoding is slow, so other flows are passed over by their bytes."""
        return any(map(reply.__contains__, needles))

    for flow in table.ask(nfct_msg, _GET, netlink.DUMP, keep=mentions_one):
        if {_source(flow, "CTA_TUPLE_ORIG"), _source(flow, "CTA_TUPLE_REPLY")} & wanted:
            with suppress(FileNotFoundError):
                # What the kernel said of a flow names it, zone and all.
                table.exchange(_DELETE, 0, bytes(flow.data[netlink.HEADER.size :]))
