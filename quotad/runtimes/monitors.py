"""Finding a sandbox's VMM, and asking it things under a deadline."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp

from quotad.errors import Refused
from quotad.kernel.cgroup import cgroup_of
from quotad.runtimes.cloud_hypervisor import CloudHypervisor
from quotad.runtimes.firecracker import Firecracker
from quotad.runtimes.qemu import Qemu
from quotad.runtimes.vmm import Vmm, VmmFailure
from quotad.store.sandbox_record import Monitor
from quotad.syscalls import peer_credentials

KINDS: dict[str, type[Vmm]] = {"qemu": Qemu, "firecracker": Firecracker, "cloud-hypervisor": CloudHypervisor}
_ATTACH_SECONDS = 5
_SENSELESS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, asyncio.LimitOverrunError)


def _identity(path: str) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_dev, status.st_ino


def is_replaced(monitor: Monitor) -> bool:
    """A VMM can write to its own folder, and could point the path at a neighbour's socket."""
    try:
        return _identity(monitor.socket) != monitor.socket_id
    except OSError:
        return True


async def ask[Result](monitor: Monitor, question: Callable[[Vmm], Awaitable[Result]], seconds: float) -> Result:
    """Raises only VmmFailure."""
    try:
        if is_replaced(monitor):
            raise VmmFailure("its socket has been removed or replaced")
        async with asyncio.timeout(seconds):
            return await question(KINDS[monitor.kind](monitor.socket))
    except TimeoutError:
        raise VmmFailure(f"no answer in {seconds:g} s") from None
    except (OSError, EOFError, aiohttp.ClientError) as error:
        raise VmmFailure(getattr(error, "strerror", None) or "it hung up") from None
    except _SENSELESS:
        raise VmmFailure("its answer made no sense") from None


async def find_monitor(kind: str, path: str, cgroup: Path, root: Path) -> Monitor:
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            probe.connect(path)
            home = cgroup_of(peer_credentials(probe)[0], root)
        monitor = Monitor(kind=kind, socket=path, socket_id=_identity(path))
    except OSError as error:
        raise Refused(f"cannot reach {kind} at {path}: {error.strerror or error}; check --vmm-socket") from None
    if not home.is_relative_to(cgroup):
        raise Refused(f"the VMM behind {path} runs in {home}, not in {cgroup}; attach the cgroup that holds it")
    try:
        guest = await ask(monitor, lambda vmm: vmm.guest_memory(), _ATTACH_SECONDS)
    except VmmFailure as error:
        raise Refused(
            f"{kind} at {path} cannot be controlled: {error}; check --vmm, and give quotad a socket of its own"
        ) from None
    # Page tables, the host's and the second stage's, take a 256th of what they map.
    return monitor.model_copy(update={"memory_needed": guest + guest // 256 + KINDS[kind].overhead})
