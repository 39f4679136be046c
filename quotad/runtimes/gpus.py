"""How many GPUs a sandbox has, by the device nodes that it was given."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

_NODE = re.compile(r"/dev/(nvidia|dri/renderD|accel/accel)\d+")


def count_among(device_paths: Iterable[str]) -> int:
    """An NVIDIA card may have a render node as well as its own."""
    kinds = Counter(found[1] for path in set(device_paths) if (found := _NODE.fullmatch(path)))
    return max(kinds["nvidia"], kinds["dri/renderD"]) + kinds["accel/accel"]


def count_under(root: Path) -> int:
    nodes = []
    for folder in ("dev", "dev/dri", "dev/accel"):
        # A link in the sandbox would be followed on the node.
        if (root / folder).is_symlink() or not (root / folder).is_dir():
            continue
        with os.scandir(root / folder) as entries:
            named = [entry for entry in entries if _NODE.fullmatch(f"/{folder}/{entry.name}")]
        nodes += [f"/{folder}/{entry.name}" for entry in named if stat.S_ISCHR(os.lstat(entry).st_mode)]
    return count_among(nodes)
