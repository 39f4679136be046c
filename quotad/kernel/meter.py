"""The daemon's side of bpf/meter.c: accounts, links and the lease."""

import ctypes
import math
import mmap
import time
from collections.abc import Collection, Mapping
from ipaddress import IPv4Address, IPv6Address

from quotad.core.breaker import Position
from quotad.core.budgets import KERNEL_COUNTED
from quotad.kernel import layout, libbpf
from quotad.kernel.activity import Activities, Activity
from quotad.kernel.links import Link, has_xdp_program, ingress_filters
from quotad.kernel.pins import PROGRAMS, Pins
from quotad.kernel.slots import Slots
from quotad.policy.addresses import Address

_DIRECTIONS = (libbpf.INGRESS, libbpf.EGRESS)
# An account's `cut`, as stored in the kernel. Any other value is a cut too.
_CUT_CODES = {
    Position.RUNNING: 0,
    Position.PAUSED_BY_HAND: 2,
    Position.PAUSED_BY_EDIT: 3,
    Position.ISOLATED: 4,
    Position.PAUSED: 5,
    Position.TERMINATED: 6,
    Position.CLOSED: 7,
}


def dead_end(address: Address) -> Address:
    """An unassigned multicast group whose Internet checksum equals the address's."""
    group = int(IPv4Address("225.254.0.0") if address.version == 4 else IPv6Address("ff02:7164::"))
    # The checksum adds 16-bit words modulo 0xffff, and 2**16 is 1 modulo that.
    return type(address)(group + (int(address) - group) % 0xFFFF)


def filter_handle(instance: str) -> int:
    return int(instance, 16) | 1


def remove_filters(ifindex: int, instance: str) -> None:
    for direction in _DIRECTIONS:
        libbpf.detach_filter(ifindex, direction, filter_handle(instance))


def _fill(field: ctypes.Array[ctypes.c_uint8], content: bytes) -> None:
    field[: len(content)] = list(content)


def _packed(address: Address) -> bytes:
    return address.packed if address.version == 6 else bytes(10) + b"\xff\xff" + address.packed


class Account:
    """A session's counters. Reads and writes go straight to the kernel's memory.

    The kernel has only this node's part, so what was used elsewhere is taken off on the way in and added coming out.
    """

    def __init__(self, index: int, shared: layout.Account, elsewhere: Mapping[str, float]) -> None:
        self.index = index
        self._elsewhere = elsewhere
        self._shared = shared

    @property
    def _budgets(self) -> dict[str, layout.Budget]:
        return dict(zip(KERNEL_COUNTED, self._shared.budgets[:], strict=True))

    @property
    def position(self) -> Position | None:
        """The network is cut in every position but RUNNING, and before it has been given one."""
        return next((position for position, code in _CUT_CODES.items() if code == self._shared.cut), None)

    def follow(self, position: Position) -> None:
        self._shared.cut = _CUT_CODES[position]

    def used(self) -> dict[str, int]:
        return {name: budget.used + self._offset(name) for name, budget in self._budgets.items()}

    def raw(self) -> bytes:
        return bytes(self._shared)

    def _offset(self, name: str) -> int:
        return int(self._elsewhere.get(name, 0))

    def _own(self, totals: Mapping[str, float], name: str) -> int:
        return max(math.ceil(totals[name]) - self._offset(name), 0) if name in totals else layout.NO_LIMIT

    def holds(self, name: str, limits: Mapping[str, float]) -> bool:
        return bool(self._budgets[name].limit == self._own(limits, name))

    def stopped_at(self) -> dict[str, int]:
        return {
            name: each.stopped_at - 1 + self._offset(name) for name, each in self._budgets.items() if each.stopped_at
        }

    def seed(self, used: Mapping[str, float]) -> None:
        for name, budget in self._budgets.items():
            budget.used = self._own(used, name) if name in used else 0

    def arm(self, limits: Mapping[str, float], ring_at: Mapping[str, float], needs_lease: bool) -> None:
        self._shared.needs_lease = needs_lease
        for name, budget in self._budgets.items():
            budget.limit, budget.ring_at = self._own(limits, name), self._own(ring_at, name)
            if 0 < budget.stopped_at <= budget.limit:
                budget.stopped_at = 0

    def close(self) -> None:
        self._shared.cut = True
        self._shared.owner = 0


class Meter:
    def __init__(self, pins: Pins, instance: str) -> None:
        self._handle = filter_handle(instance)
        self._links = libbpf.open_pin(pins.maps / "links")
        self._programs = [libbpf.open_pin(pins.build / name) for name in PROGRAMS]
        self._program_ids = [int(libbpf.describe(program)["prog_id"]) for program in self._programs]
        self.bells = libbpf.RingBuffer(libbpf.open_pin(pins.build / "bells"))

        self.activities = Activities(pins)
        self._accounts = Slots(pins.maps / "accounts", layout.Account)
        self._lease = ctypes.c_uint64.from_buffer(mmap.mmap(libbpf.open_pin(pins.maps / "lease"), mmap.PAGESIZE))

    def renew_lease(self, seconds: float) -> None:
        self._lease.value = time.monotonic_ns() + int(seconds * 1e9)

    def open_account(self, session_id: str, used: Mapping[str, float], elsewhere: Mapping[str, float]) -> Account:
        """The account that the last daemon left for this session, or else a new one, cut until it is armed."""
        index, shared, is_new = self._accounts.claim(session_id, cut=True)
        account = Account(index, shared, elsewhere)
        if is_new:
            account.seed(used)
        return account

    def sweep(self, held_links: Collection[int]) -> None:
        """Close what the last daemon left and no session has claimed."""
        for ifindex in set(libbpf.keys(self._links, ctypes.c_uint32)).difference(held_links):
            self.close_link(ifindex)
        for index, shared in self._accounts.take_unclaimed():
            Account(index, shared, {}).close()

    def hold_link(self, link: Link, account: Account, activity: Activity, bytes_per_second: int) -> None:
        entry = layout.Link(
            bytes_per_second=bytes_per_second,
            account=account.index,
            activity=activity.index,
            tag=link.tag,
            bridge=link.bridge,
            address_count=len(link.addresses),
        )
        for name in ("host_mac", "sandbox_mac", "bridge_mac"):
            _fill(getattr(entry, name), bytes.fromhex(getattr(link, name).replace(":", "")))
        _fill(entry.addresses, b"".join(_packed(address) for address in link.addresses))
        _fill(entry.dead_ends, b"".join(_packed(dead_end(address)) for address in link.addresses))
        libbpf.update(self._links, ctypes.c_uint32(link.ifindex), entry)

    def has_link(self, link: Link, account: Account, activity: Activity, bytes_per_second: int) -> bool:
        """Whether a link that is held already has these."""
        entry, wanted = layout.Link(), (account.index, activity.index, bytes_per_second)
        is_held = libbpf.lookup(self._links, link.ifindex, entry)
        return is_held and (entry.account, entry.activity, entry.bytes_per_second) == wanted

    def close_link(self, ifindex: int) -> None:
        """Forget a link. Its filters, if it still has them, then drop everything."""
        libbpf.delete(self._links, ctypes.c_uint32(ifindex))

    def bandwidth_of(self, ifindex: int) -> int | None:
        entry = layout.Link()
        return int(entry.bytes_per_second) if libbpf.lookup(self._links, ifindex, entry) else None

    def has_filters(self, ifindex: int) -> bool:
        found = [libbpf.filter_program_id(ifindex, direction, self._handle) for direction in _DIRECTIONS]
        return found == self._program_ids

    def bypass(self, link: Link) -> str | None:
        """What else handles the sandbox's packets on its link, and so could send them round every rule."""
        others = {kind for kind, handle in ingress_filters(link.ifindex) if (kind, handle) != ("bpf", self._handle)}
        if others or libbpf.has_tcx_programs(link.ifindex) or has_xdp_program(link.ifindex):
            what = f"tc filter ({min(others)})" if others else "XDP or tcx program"
            return f"{link.name} has another tool's {what}, which could send traffic round nftables; remove it"
        return None

    def attach_filters(self, ifindex: int) -> None:
        for direction, program in zip(_DIRECTIONS, self._programs, strict=True):
            libbpf.attach_filter(ifindex, direction, self._handle, program)
        if not self.has_filters(ifindex):
            raise OSError("the link has an `ingress` qdisc, which cannot filter both ways; replace it with clsact")
