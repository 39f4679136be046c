"""The daemon's side of bpf/activity.h: each sandbox's counters, and where its traffic goes."""

import socket
from collections import defaultdict
from collections.abc import Collection
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass
from ipaddress import IPv6Address

from quotad.kernel import layout, libbpf
from quotad.kernel.pins import Pins
from quotad.kernel.slots import Slots
from quotad.policy.addresses import Address

# In the order of the kernel's counters.
COUNTED = ("flows", "destinations", "processes", "files")
PROBED = ("processes", "files")


@dataclass(frozen=True)
class Traffic:
    address: Address
    port: int
    protocol: str
    connections: int
    sent: int


class Activity:
    def __init__(self, index: int, shared: layout.Activity, cgroup_id: int) -> None:
        self.index = index
        self.cgroup_id = cgroup_id
        self.shared = shared

    @property
    def _counters(self) -> dict[str, layout.Counter]:
        return dict(zip(COUNTED, self.shared.counters[:], strict=True))

    def totals(self) -> dict[str, int]:
        return {name: counter.count for name, counter in self._counters.items()}

    def arm(self, ring_at: dict[str, int], scan_seconds: float) -> None:
        self.shared.scan_window = int(scan_seconds * 1e9)
        for name, counter in self._counters.items():
            counter.ring_at = ring_at.get(name, layout.NO_LIMIT)


class Activities:
    def __init__(self, pins: Pins) -> None:
        self.refused_probes = {name for name in PROBED if not (pins.build / name).exists()}
        self._slots = Slots(pins.maps / "activities", layout.Activity)
        self._cgroups = libbpf.open_pin(pins.maps / "cgroups")
        self._destinations = libbpf.open_pin(pins.maps / "destinations")

    def open(self, sandbox_id: str, cgroup_id: int, account: int) -> Activity:
        index, shared, _ = self._slots.claim(sandbox_id)
        shared.account = account
        try:
            libbpf.update(self._cgroups, c_uint64(cgroup_id), c_uint32(index))
        except OSError:
            shared.owner = 0
            raise
        return Activity(index, shared, cgroup_id)

    def close(self, activity: Activity) -> None:
        libbpf.delete(self._cgroups, c_uint64(activity.cgroup_id))
        activity.shared.owner = 0

    def cgroup_ids(self) -> set[int]:
        return set(libbpf.keys(self._cgroups, c_uint64))

    def sweep(self, held_cgroups: Collection[int]) -> None:
        """Close what the last daemon left and no sandbox has claimed."""
        for cgroup_id in self.cgroup_ids().difference(held_cgroups):
            libbpf.delete(self._cgroups, c_uint64(cgroup_id))
        for _, shared in self._slots.take_unclaimed():
            shared.owner = 0

    def traffic(self, tags: Collection[int]) -> dict[int, list[Traffic]]:
        """By the tag of each link asked for. It reads the whole table, so ask for many at once."""
        keys, values = (layout.FlowKey * layout.MAX_FLOWS)(), (layout.Destination * layout.MAX_FLOWS)()
        found = defaultdict(list)
        for index in range(libbpf.dump(self._destinations, keys, values)):
            if (key := keys[index]).tag in tags:
                address, value = IPv6Address(bytes(key.remote)), values[index]
                protocol = layout.PROTOCOLS.get(key.protocol, f"protocol {key.protocol}")
                service = (socket.ntohs(key.remote_port), protocol)
                found[key.tag].append(
                    Traffic(address.ipv4_mapped or address, *service, value.connections, value.bytes_sent)
                )
        return found
