"""Sessions that come and go, and counting what could be left of them."""

import ctypes
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from quotad.daemon.leftovers import launch_parent
from quotad.kernel import layout, libbpf
from quotad.kernel.mounts import cgroup_root
from quotad.kernel.pins import Pins
from quotad.kernel.slots import Slots
from tests.lab.world import Host, patient, sh

AT_ONCE = 8


def come_and_go(daemon, profile, count):
    """Each is launched as `quotad run` does it, with a cgroup and a veth, and is waited for until it is gone."""

    def one(_):
        with closing(Host()) as host:
            held = daemon.client.call("POST", "/v1/launches", {"pid": host.pid, "profile": profile})
        daemon.client.call("POST", f"/v1/sessions/{held['session']}/sandboxes/{held['sandbox']}/finish")

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(one, range(count)))


def _keys(pin, kind):
    descriptor = libbpf.open_pin(pin)
    try:
        return len(list(libbpf.keys(descriptor, kind)))
    finally:
        os.close(descriptor)


def _descriptors(processes):
    """The fewest seen in a moment: the daemon closes a caller's connection just after the caller has its answer."""
    counts = []
    for _ in range(10):
        counts.append(sum(each.num_fds() for each in processes))
        time.sleep(patient(0.02))
    return min(counts)


def leftovers(daemon):
    """The kernel's tables of flows are left out: they have a fixed size, and drop their oldest entries."""
    maps, enforcer = Pins(Path("/sys/fs/bpf"), daemon.instance).maps, psutil.Process(daemon.process.pid)
    slots = [Slots(maps / "accounts", layout.Account), Slots(maps / "activities", layout.Activity)]
    entries = _keys(maps / "links", ctypes.c_uint32) + _keys(maps / "cgroups", ctypes.c_uint64)
    # SQLite keeps a descriptor for as many readers as it has ever had at once.
    databases = sum(".db" in each.path for each in enforcer.open_files())
    return {
        "descriptors": _descriptors([enforcer, *enforcer.children()]) - databases,
        "map entries": entries + sum(len(list(each.take_unclaimed())) for each in slots),
        "words of rules": len(sh(f"nft list table inet {daemon.table}").split()),
        "links": len(socket.if_nameindex()),
        "cgroups": len(list(launch_parent(cgroup_root(), daemon.instance).glob("*/"))),
        "metric series": len(daemon.client.call("GET", "/metrics").splitlines()),
    }
