"""The pinned eBPF objects, and running the loader when they are not there.

<bpffs>/quotad-<instance>/v<layout>/           the maps, which outlive upgrades of the programs
<bpffs>/quotad-<instance>/v<layout>/<build>/   the programs, the probes and their ring buffer
"""

import hashlib
import shutil
import subprocess
from pathlib import Path

from quotad import syscalls
from quotad.errors import Refused
from quotad.kernel import layout, mounts

SYSTEM_PYTHON = "/usr/bin/python3"
PROGRAMS = ("from_sandbox", "to_sandbox")
HEADERS_FIX = "apt-get install linux-headers-generic (any version will do)"
BCC_FIX = "apt-get install python3-bpfcc"

_HERE = Path(__file__).parent
_SOURCES = _HERE / "bpf"
_MAPS = ("links", "accounts", "lease", "flows", "activities", "cgroups", "destinations")
_CONSTANTS = [name for name in vars(layout) if name.startswith(("MAX_", "STAMP_"))]


def find_headers() -> tuple[Path, Path] | None:
    """The common and the generated half of the oldest installed kernel headers, which bcc copes with best."""
    found = Path("/usr/src").glob("linux-headers-*/include/generated/autoconf.h")
    for generated in sorted((path.parents[2] for path in found), key=_version):
        # Debian keeps the two halves in separate packages; Ubuntu links them into one tree.
        siblings = generated.parent.glob("linux-headers-*-common")
        halves = [generated, *(path for path in siblings if generated.name.startswith(path.name[:-6]))]
        for common in halves:
            if (common / "include/linux/kconfig.h").exists():
                return common, generated
    return None


def _version(headers: Path) -> list[int]:
    return [int(part) for part in headers.name.split("-")[2].split("+")[0].split(".") if part.isdigit()]


class Pins:
    def __init__(self, bpffs: Path, instance: str) -> None:
        self._bpffs = bpffs
        self._root = bpffs / f"quotad-{instance}"
        self.maps = self._root / f"v{layout.LAYOUT_VERSION}"
        self._defines = [f"-D{name}={getattr(layout, name)}" for name in _CONSTANTS]
        sources = [path.read_bytes() for path in (_HERE / "loader.py", *sorted(_SOURCES.iterdir()))]
        self.build = self.maps / hashlib.sha256(repr((sources, self._defines)).encode()).hexdigest()[:12]

    def load(self) -> None:
        if not mounts.is_mounted(self._bpffs, "bpf"):
            syscalls.mount("bpf", self._bpffs, "bpf", options="mode=0700")
        if self.build.exists():
            return
        headers = find_headers()
        if headers is None:
            raise Refused(f"bcc needs kernel headers, and /usr/src has none; {HEADERS_FIX}")
        # The build appears by a rename, so a loader that dies halfway leaves nothing that looks whole.
        staging = self.maps / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        self._run_loader(staging, *headers)
        staging.rename(self.build)

    def _run_loader(self, into: Path, common: Path, generated: Path) -> None:
        includes = [generated / "include", generated / "include/generated/uapi"]
        includes += [
            *generated.glob("arch/*/include/generated"),
            *generated.glob("arch/*/include/generated/uapi"),
        ]
        cflags = ["-w", *self._defines, *(f"-I{path}" for path in includes)]
        cflags += [f'-D{name.upper()}_PIN="{self.maps / name}"' for name in _MAPS]
        arguments = [_HERE / "loader.py", _SOURCES / "meter.c", into, ",".join(PROGRAMS), *cflags]
        loader = subprocess.run(
            [SYSTEM_PYTHON, "-I", *map(str, arguments)],
            env={"BCC_KERNEL_SOURCE": str(common)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if "No module named 'bcc'" in loader.stderr:
            raise Refused(f"{SYSTEM_PYTHON} cannot import bcc; {BCC_FIX}")
        if loader.returncode:
            raise Refused(f"the eBPF programs did not load; run `quotad doctor`:\n{loader.stderr[-4000:]}")

    def remove_outdated(self) -> None:
        """Call once every link runs the current programs."""
        for path in (*self._root.iterdir(), *self.maps.iterdir()):
            if path.is_dir() and path not in (self.maps, self.build):
                shutil.rmtree(path)

    def remove(self) -> None:
        if self._root.exists():
            shutil.rmtree(self._root)
