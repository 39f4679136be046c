"""A hard cap on a folder: a project quota, or a volume that is no larger."""

import ctypes
import errno
import fcntl
import os
import re
import secrets
import stat
import struct
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from quotad import syscalls
from quotad.errors import Refused

# ext4's own ratio, so that empty files use up no more than the workspace's share of the inodes.
BYTES_PER_FILE = 16 << 10

_OUR_PROJECTS = range(0x7100_0000, 0x7200_0000)
_PROJECT_QUOTA = 2
_GET_STATE, _GET_QUOTA, _SET_QUOTA = (command << 8 | _PROJECT_QUOTA for command in (0x5805, 0x800007, 0x800008))
_ENFORCED, _LIMITS_VALID, _QUOTA_BLOCK = 1 << 5, 1 | 4, 1024
_GET_ATTRIBUTES, _SET_ATTRIBUTES, _INHERITS = 0x801C_581F, 0x401C_5820, 0x200
_ATTRIBUTES = struct.Struct("5I8x")


class _Quota(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("blocks", "soft_blocks", "space_used", "files", "soft_files")),
        *((name, ctypes.c_uint64) for name in ("files_used", "block_time", "file_time")),
        ("valid", ctypes.c_uint32),
    )


class Workspace(BaseModel):
    folders: dict[Path, int]
    """Each with its inode, by which a folder that was swapped for another is noticed."""
    project: int | None = None
    in_user_namespace: bool = False


def _overlay_folders(device: int, pid: int | None) -> list[Path]:
    """An overlay writes to its upper folder, by way of its work folder."""
    for line in Path(f"/proc/{pid or 'self'}/mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = line.split()
        if fields[2] == f"{os.major(device)}:{os.minor(device)}" and fields[-3] == "overlay":
            found = re.findall(r"(?:^|,)(?:upperdir|workdir)=(/[^,]*)", fields[-1])
            return [Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each)) for each in found]
    return []


def _workspace_of(folders: list[Path], pid: int | None) -> Workspace:
    own_namespace = bool(pid) and not Path(f"/proc/{pid}/ns/user").samefile("/proc/self/ns/user")
    return Workspace(folders={each: each.stat().st_ino for each in folders}, in_user_namespace=own_namespace)


def named_workspace(path: Path, pid: int | None) -> Workspace:
    if not path.is_dir():
        raise Refused(f"the workspace {path} is not a folder; create it first")
    # The layers of an overlay that the node itself booted from are out of its sight.
    layers = [folder for folder in _overlay_folders(path.stat().st_dev, None) if folder.exists()]
    return _workspace_of(layers or [path.resolve()], pid)


def writable_layer(root: Path, pid: int) -> Workspace | None:
    """A container's workspace, unless it is given another."""
    with suppress(OSError):
        if folders := _overlay_folders(root.stat().st_dev, pid):
            return _workspace_of(folders, pid)
    return None


@contextmanager
def _opened(workspace: Workspace, folder: Path | None = None) -> Iterator[int]:
    folder = folder or next(iter(workspace.folders))
    with syscalls.opened(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
        if os.fstat(descriptor).st_ino != workspace.folders[folder]:
            raise OSError(errno.ESTALE, f"{folder} has been replaced")
        yield descriptor


def volume_size(workspace: Workspace) -> int | None:
    """None for the node's root file system, which is no volume of the sandbox's, and for one that gives no size."""
    with _opened(workspace) as folder:
        # A folder in a project gives its quota as the size of its file system.
        if has_project_quotas(workspace) and _attributes(folder)[3]:
            return None
        space = os.fstatvfs(folder)
        return None if os.fstat(folder).st_dev == Path("/").stat().st_dev else space.f_blocks * space.f_frsize or None


def has_project_quotas(workspace: Workspace) -> bool:
    state = ctypes.create_string_buffer(256)
    with _opened(workspace) as folder, suppress(OSError):
        syscalls.quotactl(folder, _GET_STATE, 0, state)
    return bool(struct.unpack_from("H", state, 2)[0] & _ENFORCED)


def _quota(folder: int, project: int) -> _Quota:
    quota = _Quota()
    # XFS has no entry for a project that was never used.
    with suppress(FileNotFoundError, ProcessLookupError):
        syscalls.quotactl(folder, _GET_QUOTA, project, quota)
    return quota


def _attributes(descriptor: int) -> list[int]:
    return list(_ATTRIBUTES.unpack(fcntl.ioctl(descriptor, _GET_ATTRIBUTES, bytes(_ATTRIBUTES.size))))


def _put_in_project(descriptor: int, project: int) -> None:
    attributes = _attributes(descriptor)
    attributes[0] |= _INHERITS if stat.S_ISDIR(os.fstat(descriptor).st_mode) else 0
    attributes[3] = project
    fcntl.ioctl(descriptor, _SET_ATTRIBUTES, _ATTRIBUTES.pack(*attributes))


def _put_tree_in_project(top: int, project: int) -> None:
    """What is there already counts too. The sandbox may be changing the tree, so no link is followed."""
    device = os.fstat(top).st_dev
    for _, folders, names, folder in os.fwalk(dir_fd=top):
        if os.fstat(folder).st_dev != device:
            folders.clear()
            continue
        _put_in_project(folder, project)
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if stat.S_ISREG(status.st_mode) and status.st_dev == device:
                    file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                    try:
                        _put_in_project(file, project)
                    finally:
                        os.close(file)


def is_in_its_project(workspace: Workspace) -> bool:
    for folder in workspace.folders:
        with _opened(workspace, folder) as descriptor:
            flags, _, _, project, _ = _attributes(descriptor)
        if project != workspace.project or not flags & _INHERITS:
            return False
    return True


def join_project(workspace: Workspace, in_use: Container[int]) -> int:
    """The project of a held workspace that this one is, or lies in; or else a new one."""
    with _opened(workspace) as first:
        project = _attributes(first)[3]
        if project and project not in _OUR_PROJECTS:
            raise OSError(errno.EBUSY, f"it is in project {project}, which is another tool's")
        project *= project in in_use
        while not project:
            project = secrets.choice(_OUR_PROJECTS)
            quota = _quota(first, project)
            project *= not (quota.files_used or quota.blocks)
    for folder in workspace.folders:
        with _opened(workspace, folder) as descriptor:
            _put_tree_in_project(descriptor, project)
    return project


def hold_quota(workspace: Workspace, size: int | None) -> bool:
    """Set the project's quota, or with None lift it, and read it back. True if it had been something else."""
    assert workspace.project
    wanted = ((size or 0) // _QUOTA_BLOCK // 4 * 4, (size or 0) // BYTES_PER_FILE)
    with _opened(workspace) as folder:
        before = _quota(folder, workspace.project)
        if (before.blocks, before.files) == wanted:
            return False
        quota = _Quota(blocks=wanted[0], files=wanted[1], valid=_LIMITS_VALID)
        syscalls.quotactl(folder, _SET_QUOTA, workspace.project, quota)
        if (after := _quota(folder, workspace.project)).files != wanted[1] or bool(after.blocks) != bool(size):
            raise OSError(errno.EIO, "the quota did not read back")
    return True
