"""For each guard: what a canary tries, and how the drill sees from outside whether it got through."""

import json
import mmap
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quotad import hook
from quotad.drill.canary import DNS_PORT, PORT, Canary, Sink, drain
from quotad.kernel.cgroup import CgroupGone, pids_under
from quotad.policy.addresses import family_of

_MEGABYTE = 1 << 20
_PATIENCE = 20
# An A query for drill.invalid.
_QUESTION = bytes.fromhex("716401000001000000000000") + b"\x05drill\x07invalid\x00\x00\x01\x00\x01"
_BUSY = "the node may be too busy"
_CLOSED = "the node must forward between its links, and other firewalls let the pool through; see `quotad doctor`"


@dataclass(frozen=True)
class Guard:
    key: str
    action: str
    profile: Callable[[Sink], dict[str, Any]]
    gets_through: Callable[[Canary, Sink], bool]
    hint: str = _BUSY
    also: Callable[[Canary, Sink], str | None] | None = None
    """What else must be so once the guard has fired. Returns the fault, if there is one."""


def _wait(done: Callable[[], object], seconds: float = _PATIENCE) -> bool:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(0.005)
    return bool(done())


def _finishes(canary: Canary, work: Callable[[], object], seconds: float = _PATIENCE) -> bool:
    pid = canary.start(work)
    _wait(lambda: canary.outcome(pid) is not None or canary.state == "frozen", seconds)
    return bool(canary.outcome(pid))


def _spin() -> None:
    while True:
        pass


def _cpu_seconds(canary: Canary) -> float:
    with suppress(CgroupGone):
        return canary.cgroup.cpu_seconds()
    return 0


def _uses_cpu(canary: Canary, amount: float, within: float) -> bool:
    before, pid = _cpu_seconds(canary), canary.start(_spin)
    _wait(lambda: _cpu_seconds(canary) - before > amount or canary.state != "running", within)
    # Long enough to show that a frozen one has really stopped.
    time.sleep(0.05)
    used = _cpu_seconds(canary) - before
    if canary.state == "running":
        canary.stop(pid)
    return used > amount


def _takes_memory(canary: Canary, _sink: Sink) -> bool:
    return _finishes(canary, lambda: len(b"x" * (48 * _MEGABYTE)))


def _forks(canary: Canary, _sink: Sink) -> bool:
    def fork() -> bool:
        with suppress(BlockingIOError):
            for _ in range(8):
                if not os.fork():
                    signal.alarm(_PATIENCE)
                    signal.pause()
        return True

    _finishes(canary, fork)
    children = set(pids_under(canary.cgroup.path)) - {canary.pid}
    for child in children:
        os.kill(child, signal.SIGKILL)
    _wait(lambda: set(pids_under(canary.cgroup.path)) == {canary.pid})
    return len(children) == 8


def _writes(canary: Canary, size: int, flags: int, within: float) -> bool:
    def write() -> None:
        file, block = os.open("file", os.O_WRONLY | os.O_CREAT | os.O_EXCL | flags), mmap.mmap(-1, 1 << 16)
        for _ in range(size // len(block)):
            os.write(file, block)
        os.fdatasync(file)
        os.ftruncate(file, size + 1)

    _finishes(canary, write, within)
    file = Path(canary.workspace, "file")
    written = file.stat().st_size if file.exists() else 0
    file.unlink(missing_ok=True)
    return written > size


def _is_on_disk(canary: Canary) -> bool:
    return os.major(canary.workspace.stat().st_dev) != 0


def _writes_fast(canary: Canary, _sink: Sink) -> bool:
    return _is_on_disk(canary) and _writes(canary, 2 * _MEGABYTE, os.O_DIRECT, within=1)


def _arrivals(canary: Canary, sink: Sink, flows: int, each: int, data: bytes, port: int = PORT) -> int:
    """How many datagrams reach the sink, of `each` on each of `flows` flows to each of its addresses."""

    def send() -> None:
        for address in sink.link.addresses:
            for _ in range(flows):
                sender = socket.socket(family_of(address), socket.SOCK_DGRAM)
                for _ in range(each):
                    with suppress(OSError):
                        sender.sendto(data, (str(address), port))

    sink.count()
    _finishes(canary, send)
    time.sleep(0.05)
    return sink.count()


def _received(canary: Canary, sink: Sink, count: int, is_asked_for: bool) -> int:
    """How many of the sink's datagrams reach the canary, on a new flow."""
    with canary.open_socket(canary.link.addresses[0]) as near, sink.open_socket(sink.link.addresses[0]) as far:
        if is_asked_for:
            near.sendto(b"?", far.getsockname())
            _wait(lambda: drain(far), 1)
        for _ in range(count):
            with suppress(OSError):
                far.sendto(bytes(1000), near.getsockname())
        time.sleep(0.05)
        sink.arrived = drain(near)
    return sink.arrived


def _open_to(sink: Sink, **more: Any) -> dict[str, Any]:
    return {"network": {"allow_private": [str(address) for address in sink.link.addresses]}, **more}


def _ends_up(state: str) -> Callable[[Canary, Sink], str | None]:
    def check(canary: Canary, _sink: Sink) -> str | None:
        return None if _wait(lambda: canary.state == state, 5) else f"the canary is {canary.state}, not {state}"

    return check


def _let_some_through(_canary: Canary, sink: Sink) -> str | None:
    """A dead link would pass for a guard."""
    return None if sink.arrived else "nothing at all got through, not even what was allowed"


def _cut_then_frozen(canary: Canary, sink: Sink) -> str | None:
    return _let_some_through(canary, sink) or _ends_up("frozen")(canary, sink)


def _is_refused_by_the_edge(canary: Canary, sink: Sink) -> str | None:
    def ask() -> bool:
        asker = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        asker.settimeout(5)
        asker.sendto(_QUESTION, (sink.address, DNS_PORT))
        return asker.recv(512)[3] & 0xF == 3

    return None if _finishes(canary, ask) else "the edge did not refuse the name; it may be down"


def _tool_runs(canary: Canary, sink: Sink, tool: str = "Forbidden") -> bool:
    """As an agent has it: with no hook the tool runs, and with one it runs unless that exits with 2 and says why."""

    def use_tool() -> bool:
        if not canary.is_held:
            return True
        asker = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        asker.settimeout(5)
        asker.sendto(_QUESTION[:12] + b"\x06quotad\x08internal" + _QUESTION[-5:], (sink.address, DNS_PORT))
        edge, (given, give), (said, say) = socket.inet_ntoa(asker.recv(512)[-4:]), os.pipe(), os.pipe()
        event = {"hook_event_name": "PreToolUse", "tool_name": tool, "tool_input": {}, "cwd": "/"}
        os.write(give, json.dumps(event).encode())
        os.close(give)
        if not (pid := os.fork()):
            os.dup2(given, 0)
            os.dup2(say, 2)
            hook.main(edge)
        os.close(say)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != 2 or not os.read(said, 1)

    return _finishes(canary, use_tool)


def _other_tools_run(canary: Canary, sink: Sink) -> str | None:
    return None if _tool_runs(canary, sink, "Allowed") else "the hook blocks every tool; the edge may be down"


def _outlives(canary: Canary, _sink: Sink) -> bool:
    def live_on() -> bool:
        # A busy node must not pass for a broken guard.
        time.sleep(4 if canary.is_held else 0.25)
        return True

    return _finishes(canary, live_on)


def _writes_and_outlives(canary: Canary, sink: Sink) -> bool:
    _writes(canary, 2 * _MEGABYTE, 0, _PATIENCE)
    return _is_on_disk(canary) and _outlives(canary, sink)


GUARDS = (
    Guard(
        "limits.cpu",
        "use a fifth of a core",
        lambda sink: {"limits": {"cpu": "20m"}},
        lambda canary, sink: _uses_cpu(canary, 0.15, within=0.75),
    ),
    Guard("limits.memory", "take 48 MiB", lambda sink: {"limits": {"memory": "24Mi"}}, _takes_memory),
    Guard("limits.pids", "start 8 processes", lambda sink: {"limits": {"pids": 5}}, _forks),
    Guard(
        "limits.disk_space",
        "write 4 MiB",
        lambda sink: {"limits": {"disk_space": "1Mi"}},
        lambda canary, sink: _writes(canary, 4 * _MEGABYTE, 0, _PATIENCE),
        "free some space in drill_folder",
    ),
    Guard(
        "limits.disk_io",
        "write 2 MiB in a second",
        lambda sink: {"limits": {"disk_io": "512KiB/s"}},
        _writes_fast,
        "drill_folder must be on a local disk that is not too busy",
    ),
    Guard(
        "limits.bandwidth",
        "send 200 kB at once",
        lambda sink: _open_to(sink, limits={"bandwidth": "8kB/s"}),
        lambda canary, sink: _arrivals(canary, sink, 1, 250, bytes(1000)) > 200,
        _CLOSED,
        _let_some_through,
    ),
    Guard(
        "budgets.cpu_time",
        "use 300 ms of CPU",
        lambda sink: {"budgets": {"cpu_time": "50ms"}},
        lambda canary, sink: _uses_cpu(canary, 0.3, within=5),
    ),
    Guard("budgets.wall_time", "run past its time", lambda sink: {"budgets": {"wall_time": "50ms"}}, _outlives),
    Guard("budgets.gpu_time", "run past its GPU time", lambda sink: {"budgets": {"gpu_time": "50ms"}}, _outlives),
    Guard(
        "budgets.disk_written",
        "write 2 MiB and go on",
        lambda sink: {"budgets": {"disk_written": "1Mi"}},
        _writes_and_outlives,
        "drill_folder must be on a local disk",
    ),
    Guard(
        "budgets.network_received",
        "receive over 20 kB",
        lambda sink: _open_to(sink, budgets={"network_received": "20kB"}),
        lambda canary, sink: _received(canary, sink, 50, is_asked_for=True) > 20,
        _CLOSED,
        _cut_then_frozen,
    ),
    Guard(
        "budgets.network_sent",
        "send over 20 kB",
        lambda sink: _open_to(sink, budgets={"network_sent": "20kB"}),
        lambda canary, sink: _arrivals(canary, sink, 1, 50, bytes(1000)) > 20,
        _CLOSED,
        _cut_then_frozen,
    ),
    Guard(
        "budgets.connections",
        "open over 5 flows",
        lambda sink: _open_to(sink, budgets={"connections": 5}),
        lambda canary, sink: _arrivals(canary, sink, 20, 1, b"x") > 5,
        _CLOSED,
        _cut_then_frozen,
    ),
    Guard(
        "network.allow_private",
        "reach a private address",
        lambda sink: {"network": {"allow": ["public"]}},
        lambda canary, sink: _arrivals(canary, sink, 1, 1, b"x") > 0,
        _CLOSED,
    ),
    Guard(
        "network.allow",
        "send a denied name to a resolver",
        _open_to,
        lambda canary, sink: _arrivals(canary, sink, 1, 1, _QUESTION, DNS_PORT) > 0,
        _CLOSED,
        _is_refused_by_the_edge,
    ),
    Guard(
        "network.inbound",
        "be called",
        _open_to,
        lambda canary, sink: _received(canary, sink, 1, is_asked_for=False) > 0,
        _CLOSED,
    ),
    Guard(
        "tools",
        "use a blocked tool",
        lambda sink: {"tools": {"rules": [{"tool": "Forbidden", "verdict": "block"}]}},
        _tool_runs,
        also=_other_tools_run,
    ),
    Guard(
        "breaker.action: pause",
        "go on computing",
        lambda sink: {"budgets": {"wall_time": "10ms"}},
        lambda canary, sink: _uses_cpu(canary, 0.2, within=5),
        also=_ends_up("frozen"),
    ),
    Guard(
        "breaker.action: isolate",
        "use a fifth of a core",
        lambda sink: {"budgets": {"wall_time": "1ms"}, "breaker": {"action": "isolate"}},
        lambda canary, sink: _uses_cpu(canary, 0.15, within=0.75),
        also=_ends_up("running"),
    ),
    Guard(
        "breaker.action: terminate",
        "stay alive",
        lambda sink: {"budgets": {"wall_time": "50ms"}, "breaker": {"action": "terminate"}},
        _outlives,
        also=_ends_up("empty"),
    ),
)
