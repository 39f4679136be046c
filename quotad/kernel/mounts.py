"""Where the kernel's file systems are mounted."""

from pathlib import Path

import psutil

from quotad.errors import Refused


def _mount_points(*kinds: str) -> list[Path]:
    return [Path(mount.mountpoint) for mount in psutil.disk_partitions(all=True) if mount.fstype in kinds]


def is_mounted(path: Path, kind: str) -> bool:
    return path.resolve() in _mount_points(kind)


def is_remote(path: Path) -> bool:
    return any(path.resolve().is_relative_to(mount) for mount in _mount_points("nfs", "nfs4", "cifs", "smb3"))


def cgroup_root() -> Path:
    for path in _mount_points("cgroup2"):
        if (path / "cgroup.controllers").exists():
            return path
    raise Refused("cgroup v2 is not mounted; boot with systemd.unified_cgroup_hierarchy=1")
