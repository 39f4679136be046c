"""One cgroup v2 directory."""

import errno
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

CONTROLLERS = ("cpu", "memory", "pids", "io")
_DEATH_SECONDS = 10


class CgroupGone(Exception):
    """Whoever made the cgroup has removed it."""


def cgroup_of(pid: int, root: Path) -> Path:
    lines = Path(f"/proc/{pid}/cgroup").read_text(errors="surrogateescape").splitlines()
    return root / next(line for line in lines if line.startswith("0::")).removeprefix("0::/")


def offered_controllers(root: Path) -> set[str]:
    return set((root / "cgroup.controllers").read_text().split())


def enable_controllers(root: Path, path: Path, names: Iterable[str]) -> None:
    """Pass controllers down from the root to a cgroup, where the kernel allows. The caller checks the result."""
    for name in offered_controllers(root).intersection(names).difference(offered_controllers(path)):
        for parent in reversed(path.relative_to(root).parents):
            with suppress(OSError):
                (root / parent / "cgroup.subtree_control").write_text(f"+{name}")


def pids_under(path: Path) -> Iterator[int]:
    """Every process in a cgroup and below it."""
    for directory, _, _ in os.walk(path):
        with suppress(OSError):
            yield from map(int, Path(directory, "cgroup.procs").read_text().split())


def kill_and_remove(path: Path) -> None:
    try:
        (path / "cgroup.kill").write_text("1")
        deadline = time.monotonic() + _DEATH_SECONDS
        while "populated 1" in (path / "cgroup.events").read_text() and time.monotonic() < deadline:
            time.sleep(0.002)
        for directory, _, _ in os.walk(path, topdown=False):
            Path(directory).rmdir()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise


class Cgroup:
    """Files are opened through the directory's descriptor, so a new cgroup at the same path is never touched."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.id = os.fstat(self._directory).st_ino
        self._readers: dict[str, int] = {}

    def close(self) -> None:
        for descriptor in (self._directory, *self._readers.values()):
            os.close(descriptor)
        self._directory, self._readers = -1, {}

    def has(self, name: str) -> bool:
        return self._directory >= 0 and os.access(name, os.F_OK, dir_fd=self._directory)

    @property
    def exists(self) -> bool:
        return self.has("cgroup.events")

    def _failure(self, doing: str, error: OSError) -> Exception:
        if error.errno in (errno.ENOENT, errno.ENODEV, errno.EBADF) and not self.exists:
            return CgroupGone(self.path)
        return OSError(error.errno, f"cannot {doing} in {self.path}: {error.strerror}")

    def read(self, name: str) -> str:
        """Files stay open: that is faster, and the kernel tells inotify only of files that someone holds."""
        try:
            if name not in self._readers:
                self._readers[name] = os.open(name, os.O_RDONLY, dir_fd=self._directory)
            return os.pread(self._readers[name], 1 << 15, 0).decode()
        except OSError as error:
            # A controller that was turned off and on again has new files.
            if error.errno == errno.ENODEV and name in self._readers:
                os.close(self._readers.pop(name))
                return self.read(name)
            raise self._failure(f"read {name}", error) from None

    def write(self, name: str, value: object) -> None:
        try:
            descriptor = os.open(name, os.O_WRONLY, dir_fd=self._directory)
            try:
                os.write(descriptor, str(value).encode())
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._failure(f"write {value!r} to {name}", error) from None

    def counters(self, name: str) -> dict[str, int]:
        words = self.read(name).split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))

    def per_device(self, name: str) -> dict[str, dict[str, str]]:
        rows = (line.split() for line in self.read(name).splitlines())
        return {row[0]: dict(pair.split("=") for pair in row[1:] if "=" in pair) for row in rows}

    def cpu_seconds(self) -> float:
        return int(self.read("cpu.stat").split(maxsplit=2)[1]) / 1e6
