"""Disk space that is set aside, so that a stop can be stored when the disk is full."""

import os
from contextlib import suppress
from pathlib import Path

FILE_NAME = "reserve"
_MOST = 16 << 20
_STEP = 64 << 10


class Reserve:
    def __init__(self, state_dir: Path) -> None:
        self._descriptor = os.open(state_dir / FILE_NAME, os.O_RDWR | os.O_CREAT, 0o600)
        disk = os.fstatvfs(self._descriptor)
        self._wanted = min(_MOST, disk.f_blocks * disk.f_frsize // 8)
        self._size = os.fstat(self._descriptor).st_size

    def release(self) -> None:
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)
            self._size = 0
            # A journalling file system reuses blocks only once it has committed their release.
            os.fsync(self._descriptor)

    def refill(self) -> bool:
        """Take back as much as there is room for. True if that is all of it."""
        try:
            while self._size < self._wanted:
                os.posix_fallocate(self._descriptor, self._size, _STEP)
                self._size += _STEP
        except OSError:
            return False
        return True
