"""The workload's processes.

The command runs in a new pid namespace, as a direct child of `quotad run`. That namespace's first process
does nothing but wait for `run` to end, however it ends; the kernel then kills everything else in there.
"""

import json
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from quotad import syscalls
from quotad.errors import QuotadError, Refused
from quotad.run import confinement

REFUSED = 125


def _keep_namespace(lifeline: int) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.closerange(0, lifeline)
    os.closerange(lifeline + 1, os.sysconf("SC_OPEN_MAX"))
    os.read(lifeline, 1)
    os._exit(0)


class Workload:
    """Started, but waiting before its first instruction until `release`."""

    def __init__(self, command: Sequence[str], identity: confinement.Identity) -> None:
        lifeline, self._lifeline = os.pipe()
        self._gate, gate = socket.socketpair()
        with syscalls.opened("/proc/self/ns/pid") as own_namespace:
            os.unshare(os.CLONE_NEWPID)
            if not (keeper := os.fork()):
                _keep_namespace(lifeline)
            if not (pid := os.fork()):
                os.close(self._lifeline)
                self._gate.close()
                self._wait_then_become(gate, command, identity)
            os.setns(own_namespace, os.CLONE_NEWPID)
        os.close(lifeline)
        gate.close()
        self.pid, self._keeper = pid, keeper
        self.wait_status: int | None = None
        self._raise_any_failure()

    @staticmethod
    def _wait_then_become(gate: socket.socket, command: Sequence[str], identity: confinement.Identity) -> NoReturn:
        try:
            os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS | os.CLONE_NEWIPC)
            gate.send(b"\n")
            if given := gate.recv(1 << 16):
                confinement.become(command, identity, *json.loads(given))
        except (OSError, QuotadError) as error:
            gate.send(str(error).encode())
        finally:
            os._exit(REFUSED)

    def _raise_any_failure(self) -> None:
        if failure := self._gate.recv(4096).strip():
            raise Refused(f"the command could not be confined: {failure.decode()}")

    def release(self, resolver: str, environment: dict[str, str]) -> None:
        # A sandbox that was terminated before it began has closed its end.
        with suppress(ConnectionError):
            self._gate.send(json.dumps([resolver, environment]).encode())

    def end(self) -> None:
        """Kill whatever is left, and wait until it has gone."""
        os.close(self._lifeline)
        if self.wait_status is None:
            self.wait_status = os.waitpid(self.pid, 0)[1]
        os.waitpid(self._keeper, 0)

    def check_started(self) -> None:
        """Call after `end`."""
        with suppress(ConnectionError):
            self._raise_any_failure()
