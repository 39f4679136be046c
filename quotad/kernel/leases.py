"""Asking the kernel whether a file is still being written, by trying for a read lease on it."""

import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quotad import syscalls
from quotad.kernel import mounts


class BeingWritten(Exception):
    pass


@contextmanager
def without_writers(path: Path) -> Iterator[None]:
    """Raises BeingWritten if a process has the file open for writing. One that opens it meanwhile waits.

    Where no lease can be had, as on a network file system or a pipe, nothing is known and nothing is raised.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            if path.is_file() and not mounts.is_remote(path):
                descriptor = stack.enter_context(syscalls.opened(path, os.O_RDONLY | os.O_NONBLOCK))
                # The kernel tells of a waiting writer by SIGIO, which would kill. SIGURG is ignored.
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
                try:
                    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                except BlockingIOError:
                    raise BeingWritten from None
                stack.callback(fcntl.fcntl, descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        yield
