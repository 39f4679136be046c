"""The node's disks, and what a cgroup has written to them."""

import functools
import time
from pathlib import Path

from quotad.kernel.cgroup import Cgroup

_RESCAN_SECONDS = 5


def disks() -> frozenset[str]:
    """`major:minor` of every disk that has nothing below it.

    All I/O ends at one of these, whatever overlay, partition or volume it starts on, and passes only once.
    """
    return _scan(int(time.monotonic() // _RESCAN_SECONDS))


@functools.lru_cache(maxsize=1)
def _scan(_period: int) -> frozenset[str]:
    return frozenset(
        (disk / "dev").read_text().strip()
        for disk in Path("/sys/block").iterdir()
        if not disk.name.startswith(("loop", "ram", "zram", "sr", "fd"))
        and (disk / "dev").exists()
        and (disk / "size").read_text().strip() != "0"
        and not any((disk / "slaves").iterdir())
    )


def bytes_written(cgroup: Cgroup) -> int:
    """Dirty pages count, or a workload could fill the page cache long before the first byte reached a disk."""
    real = disks()
    written = sum(int(row.get("wbytes", 0)) for device, row in cgroup.per_device("io.stat").items() if device in real)
    return written + cgroup.counters("memory.stat")["file_dirty"]
