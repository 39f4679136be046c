"""Telling systemd about limits on a cgroup that it owns. It would otherwise put its own values back."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from quotad.kernel.limits import Ceilings

_PROPERTIES = {"memory.max": "MemoryMax", "memory.swap.max": "MemorySwapMax", "pids.max": "TasksMax"}
_IO_PROPERTIES = {"rbps": "IOReadBandwidthMax", "wbps": "IOWriteBandwidthMax"}


def owning_unit(root: Path, cgroup: Path) -> str | None:
    """The system unit whose own cgroup this is. Anything below a unit is delegated, and left alone."""
    *slices, last = cgroup.relative_to(root).parts
    is_unit = last.endswith((".scope", ".service", ".slice")) and all(part.endswith(".slice") for part in slices)
    return last if is_unit and Path("/run/systemd/system").is_dir() else None


def properties(ceilings: Ceilings, knobs: Iterable[str]) -> list[str]:
    """The unit properties that keep these knobs where they now are."""
    values = ceilings.theirs | ceilings.ours
    assignments = []
    for knob in sorted(knobs):
        name, *where = knob.split()
        value = values.get(knob)
        if where:
            assignments.append(f"{_IO_PROPERTIES[where[1]]}=/dev/block/{where[0]} {value or 'infinity'}")
        elif name == "cpu.max":
            assignments.append("CPUQuota=" + (f"{value / 1000:.2f}%" if value else ""))
        else:
            assignments.append(f"{_PROPERTIES[name]}={'infinity' if value is None else value}")
    return assignments


def set_properties(unit: str, assignments: list[str]) -> None:
    command = ["systemctl", "set-property", "--runtime", "--", unit, *assignments]
    try:
        subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except subprocess.SubprocessError as error:
        raise OSError(f"systemctl set-property {unit} failed: {getattr(error, 'stderr', error)}") from None
