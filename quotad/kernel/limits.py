"""Limits as cgroup settings. They only ever tighten what the runtime has set."""

import math
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import psutil

from quotad.kernel.cgroup import Cgroup
from quotad.kernel.disks import disks
from quotad.policy.schema import Limits

CONTROLLERS_FOR = {
    "limits.cpu": ("cpu",),
    "limits.memory": ("memory",),
    "limits.pids": ("pids",),
    # Writeback is charged to a cgroup only when it has both.
    "limits.disk_io": ("io", "memory"),
    "budgets.disk_written": ("io", "memory"),
}
CORES = os.cpu_count() or 1
ISOLATED_CORES = 0.01
_CPU_PERIOD = 100_000

# A knob is one number: "memory.max", or "io.max 8:0 rbps". CPU is in microseconds of each 100 ms.
Knobs = dict[str, int]


def knobs_for(key: str, value: float, cgroup: Cgroup) -> Knobs:
    match key:
        case "cpu":
            return {"cpu.max": round(value * _CPU_PERIOD)}
        case "memory":
            swap = {"memory.swap.max": 0} if cgroup.has("memory.swap.max") or psutil.swap_memory().total else {}
            return {"memory.max": int(value) // mmap.PAGESIZE * mmap.PAGESIZE, **swap}
        case "pids":
            return {"pids.max": int(value)}
        case "disk_io":
            return {f"io.max {disk} {way}": max(int(value), 2) for disk in disks() for way in ("rbps", "wbps")}
    return {}


def values_of(limits: Limits) -> dict[str, float]:
    return {key: value for key in Limits.model_fields if (value := getattr(limits, key)) is not None}


def read_knob(cgroup: Cgroup, knob: str) -> float:
    name, *where = knob.split()
    text = cgroup.per_device(name).get(where[0], {}).get(where[1], "max") if where else cgroup.read(name)
    value, *period = text.split()
    if value == "max":
        return math.inf
    return int(value) * _CPU_PERIOD // int(period[0]) if period else int(value)


def _write_knob(cgroup: Cgroup, knob: str, value: float) -> None:
    name, *where = knob.split()
    text = "max" if value == math.inf else str(int(value))
    if name == "cpu.max":
        text += f" {_CPU_PERIOD}"
    cgroup.write(name, f"{where[0]} {where[1]}={text}" if where else text)


def cores_allowed(cgroup: Cgroup) -> float:
    cores = read_knob(cgroup, "cpu.max") / _CPU_PERIOD if cgroup.has("cpu.max") else math.inf
    listed = cgroup.read("cpuset.cpus.effective").strip() if cgroup.has("cpuset.cpus.effective") else ""
    spans = [span.split("-") for span in listed.split(",") if span]
    return min(cores, sum(int(span[-1]) - int(span[0]) + 1 for span in spans) or CORES)


def unreclaimable_memory(cgroup: Cgroup) -> int:
    """What a lower `memory.max` could get back only by killing."""
    stat = cgroup.counters("memory.stat")
    return int(cgroup.read("memory.current")) - stat["active_file"] - stat["inactive_file"] - stat["slab_reclaimable"]


@dataclass(slots=True)
class Ceilings:
    """What the runtime set on a cgroup and what quotad has, so that each can change without erasing the other."""

    theirs: Knobs = field(default_factory=dict)
    ours: Knobs = field(default_factory=dict)

    def apply(self, cgroup: Cgroup, wanted: Mapping[str, int]) -> list[str]:
        """Hold each knob at the lower of the two. Returns those that someone had loosened."""
        loosened = []
        for knob in wanted.keys() | self.ours.keys():
            # A disk that was unplugged, or a controller that was turned off, takes its settings with it.
            name, *where = knob.split()
            if (where and where[0] not in disks()) or (knob not in wanted and not cgroup.has(name)):
                self.ours.pop(knob, None)
                continue
            current = read_knob(cgroup, knob)
            rewritten = current != self.ours.get(knob)
            if rewritten:
                self.theirs.pop(knob, None)
                self.theirs |= {knob: int(current)} if current != math.inf else {}
            target = min(self.theirs.get(knob, math.inf), wanted.get(knob, math.inf))
            if target != current:
                _write_knob(cgroup, knob, target)
                loosened += [knob] if rewritten and knob in self.ours else []
            if knob in wanted:
                self.ours[knob] = int(target)
            else:
                self.ours.pop(knob)
        return loosened
