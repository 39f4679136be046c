"""The drill's sandboxes, and the one host that they send to. Both are namespaces on the node."""

import os
import secrets
import shutil
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quotad import syscalls
from quotad.client import Client
from quotad.errors import QuotadError
from quotad.kernel import mounts, pool
from quotad.kernel.cgroup import CONTROLLERS, Cgroup, CgroupGone, enable_controllers, kill_and_remove
from quotad.policy.addresses import Address, family_of

PORT, DNS_PORT = 9, 53
_NOBODY = 65534
# Whatever goes wrong, no canary's process lives longer.
_LIFETIME = 60


@dataclass(frozen=True)
class Range:
    client: Client
    cgroup: Path
    folder: Path
    pool: pool.Pool


def _fork(prepare: Callable[[], object], work: Callable[[], object]) -> int:
    """Returns once `prepare` is done. The child exits with 0 if `work` returns something true."""
    ready, say_ready = os.pipe()
    if not (pid := os.fork()):
        code = 1
        try:
            prepare()
            syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
            os.close(say_ready)
            code = int(not work())
        finally:
            os._exit(code)
    os.close(say_ready)
    os.read(ready, 1)
    os.close(ready)
    return pid


def drain(listener: socket.socket) -> int:
    """How many datagrams were waiting."""
    count = 0
    with suppress(BlockingIOError):
        while listener.recv(2048):
            count += 1
    return count


class _Host:
    def __init__(self, site: Range) -> None:
        self.pid = _fork(lambda: os.unshare(os.CLONE_NEWNET), signal.pause)
        self.link = site.pool.connect(self.pid)
        self.namespace = os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY)

    def open_socket(self, address: Address, port: int = 0) -> socket.socket:
        with syscalls.inside_network(self.namespace):
            opened = socket.socket(family_of(address), socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        opened.setsockopt(socket.SOL_SOCKET, syscalls.SO_RCVBUFFORCE, 8 << 20)
        opened.bind((str(address), port))
        return opened

    def close(self) -> None:
        os.close(self.namespace)
        pool.delete_link(self.link.ifindex)
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


class Sink(_Host):
    def __init__(self, site: Range) -> None:
        super().__init__(site)
        self.address = str(self.link.addresses[0])
        self.arrived = 0
        self._sockets = [self.open_socket(each, port) for each in self.link.addresses for port in (PORT, DNS_PORT)]

    def count(self) -> int:
        """How many datagrams have arrived since the last call."""
        self.arrived = sum(map(drain, self._sockets))
        return self.arrived


class Canary(_Host):
    def __init__(self, site: Range) -> None:
        super().__init__(site)
        self._site = site
        self._children: list[int] = []
        self.is_held = False
        name = f"drill-{secrets.token_hex(5)}"
        (site.cgroup / name).mkdir(parents=True)
        enable_controllers(mounts.cgroup_root(), site.cgroup / name, CONTROLLERS)
        self.cgroup = Cgroup(site.cgroup / name)
        self.cgroup.write("cgroup.procs", self.pid)
        self.workspace = site.folder / "drill-workspace"
        shutil.rmtree(self.workspace, ignore_errors=True)
        self.workspace.mkdir()
        os.chown(self.workspace, _NOBODY, _NOBODY)

    def hold(self, profile: dict[str, Any]) -> None:
        target = {"pid": self.pid, "workspace": str(self.workspace), "gpus": 1}
        self._site.client.call("POST", "/v1/canaries", target | {"profile": {"name": "drill", **profile}})
        self.is_held = True

    def start(self, work: Callable[[], object]) -> int:
        """It starts only once it is told to, as it may be frozen or killed the moment that it is in the cgroup."""
        go, say_go = os.pipe()

        def prepare() -> None:
            os.setns(self.namespace, os.CLONE_NEWNET)
            os.chdir(self.workspace)
            syscalls.drop_privileges(_NOBODY, _NOBODY)
            signal.alarm(_LIFETIME)

        self._children.append(pid := _fork(prepare, lambda: os.read(go, 1) and work()))
        with suppress(CgroupGone):
            self.cgroup.write("cgroup.procs", pid)
            os.write(say_go, b"!")
        os.close(go)
        os.close(say_go)
        return pid

    def stop(self, pid: int) -> None:
        os.kill(pid, signal.SIGKILL)

    def outcome(self, pid: int) -> bool | None:
        """None while it runs."""
        found = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return None if found is None else (found.si_code, found.si_status) == (os.CLD_EXITED, 0)

    @property
    def state(self) -> str:
        with suppress(CgroupGone):
            events = self.cgroup.counters("cgroup.events")
            return "empty" if not events["populated"] else "frozen" if events["frozen"] else "running"
        return "empty"

    def close(self) -> None:
        with suppress(CgroupGone):
            self.cgroup.write("cgroup.kill", 1)
        for pid in self._children:
            self.stop(pid)
            os.waitpid(pid, 0)
        if self.is_held:
            # The daemon removes the cgroup and the link.
            with suppress(QuotadError):
                self._site.client.command(self.cgroup.path.name, "close", "the drill is over")
        super().close()
        kill_and_remove(self.cgroup.path)
        self.cgroup.close()
        shutil.rmtree(self.workspace, ignore_errors=True)
