"""Staying with a command as `env` would: same terminal, same signals, same exit status."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from quotad.client import Client, Status, session_path
from quotad.errors import NoDaemon, Refused
from quotad.run.confinement import Identity, find_user
from quotad.run.private_daemon import PrivateDaemon
from quotad.run.workload import Workload

TERMINATED = 124

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_WATCHED = signal.valid_signals() - _FAULTS - {signal.SIGKILL, signal.SIGSTOP}
_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_FROM_KERNEL = 0x80


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    user: str
    policy: Path | None
    session: str | None
    profile: str | None
    labels: Mapping[str, str]
    workspace: str | None


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    status: Status | None
    """None if the daemon was away when the command ended."""


@contextmanager
def _terminal_given_back() -> Iterator[None]:
    """A shell in the sandbox takes the terminal, and from its pid namespace cannot hand it back."""
    with ExitStack() as stack:
        with suppress(OSError):
            terminal = os.open("/dev/tty", os.O_RDWR)
            if os.tcgetpgrp(terminal) == os.getpgrp():
                stack.callback(_take_terminal, terminal)
        yield


def _take_terminal(terminal: int) -> None:
    with suppress(OSError):
        try:
            os.killpg(os.tcgetpgrp(terminal), 0)
        except ProcessLookupError:
            os.tcsetpgrp(terminal, os.getpgrp())


def _is_frozen(cgroup: str) -> bool:
    with suppress(OSError):
        return "frozen 1" in Path(cgroup, "cgroup.events").read_text()
    return False


def _wait(workload: Workload, cgroup: str, daemon: PrivateDaemon | None, on_pause: Callable[[], None]) -> None:
    was_frozen = False
    while True:
        received, frozen = signal.sigtimedwait(_WATCHED, 1), _is_frozen(cgroup)
        if received is None:
            # Not on a signal: a sandbox is frozen for a moment before it is terminated.
            if frozen and not was_frozen:
                on_pause()
            was_frozen = frozen
            continue
        if received.si_signo == signal.SIGCHLD:
            if daemon and daemon.died:
                raise Refused("the private daemon died, so the command was killed")
            pid, wait_status = os.waitpid(workload.pid, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(wait_status):
                os.kill(os.getpid(), signal.SIGSTOP)
            elif pid:
                workload.wait_status = wait_status
                return
        elif frozen and received.si_signo in _ENDING:
            # A frozen process cannot run its handler.
            os.kill(workload.pid, signal.SIGKILL)
        elif received.si_code != _FROM_KERNEL or (received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()):
            # What the terminal sends reaches the whole process group by itself, but a hang-up only its leader.
            os.kill(workload.pid, received.si_signo)


def _let_go_of_streams() -> None:
    """A pipe's other end must see it close when the command closes it."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1):
        os.dup2(nothing, descriptor)


def run(job: Job, on_pause: Callable[[str], None]) -> Outcome:
    user = find_user(job.user)
    if os.geteuid() != 0:
        raise Refused("`quotad run` needs root, to create namespaces; run it with sudo")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    with _terminal_given_back(), ExitStack() as stack:
        daemon = PrivateDaemon(job.policy) if job.policy else None
        if daemon:
            stack.callback(daemon.end)
            daemon.wait_until_ready()
        client = Client(daemon.socket_path if daemon else None)
        workload = Workload(job.command, Identity(user, blocked, job.workspace is not None))
        try:
            claim = {"session": job.session, "profile": job.profile, "labels": dict(job.labels)}
            launched = client.call("POST", "/v1/launches", claim | {"pid": workload.pid, "workspace": job.workspace})
            # The workload did not exist yet to share in what the terminal sent meanwhile.
            for number in signal.sigpending() & _ENDING:
                os.kill(workload.pid, number)
            workload.release(launched["resolver"], launched["environment"])
            _let_go_of_streams()
            _wait(workload, launched["cgroup"], daemon, lambda: on_pause(launched["session"]))
        finally:
            workload.end()
        workload.check_started()
        status = None
        with suppress(NoDaemon):
            status = client.call("POST", f"{session_path(launched['session'])}/sandboxes/{launched['sandbox']}/finish")
    assert workload.wait_status is not None
    code = os.waitstatus_to_exitcode(workload.wait_status)
    by_breaker = status and status["trip"] and status["trip"]["action"] == "terminate"
    return Outcome(TERMINATED if by_breaker else 128 - code if code < 0 else code, status)
