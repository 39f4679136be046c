"""`quotad run`, with a daemon and standing alone."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from quotad.kernel.mounts import cgroup_root
from tests.lab.boxes import SPIN
from tests.lab.daemon import QUOTAD, shared_folder
from tests.lab.terminal import Terminal
from tests.lab.world import NODE, PRIVATE, PUBLIC, eventually, sh, with_port


@pytest.fixture
def folder():
    path = shared_folder()
    yield path
    shutil.rmtree(path)


@pytest.fixture
def policy(world, folder):
    path = folder / "policy.yaml"
    path.write_text("version: 1\nprofiles:\n  - name: small\n    budgets: {cpu_time: 500ms}\n")
    return path


def traces():
    """Everything that a run could leave in the kernel or on disk."""
    return (
        sh("nft list tables; ip -br link | cut -d' ' -f1; ip route show table all; ip -6 route show table local"),
        sorted(
            path
            for path in cgroup_root().glob("quotad-????????/**/")
            if path.parent != cgroup_root() or not any(path.glob("*/"))
        ),
        sorted(Path("/sys/fs/bpf").glob("quotad-*")),
        sorted(Path("/run/quotad/standalone").glob("*")),
    )


def start(daemon, *arguments, **options):
    """Start a run whose command prints a line, and wait for that line."""
    process = subprocess.Popen(
        [QUOTAD, "run", *map(str, arguments)], env=daemon.env, stdout=subprocess.PIPE, text=True, **options
    )
    assert process.stdout.readline()
    return process


def test_standing_alone_a_trip_terminates_and_leaves_nothing(daemon, policy, folder):
    before = traces()
    done = daemon.cli(
        "run", "--policy", policy, "--report", folder / "report.json", "--", "sh", "-c", f"({SPIN}) & {SPIN}"
    )

    assert done.returncode == 124
    assert "budgets.cpu_time" in done.stderr
    report = json.loads((folder / "report.json").read_text())
    assert (report["state"], report["trip"]["action"], report["sandboxes"][0]["state"]) == (
        "tripped",
        "terminate",
        "exited",
    )
    assert 0.5 <= report["used"]["cpu_time"] < 0.6
    assert traces() == before


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -SEGV $$"], 128 + 11),
        (["/etc/passwd"], 126),
        (["no-such-program"], 127),
        (["/no/such/program"], 127),
    ],
)
def test_exit_codes_are_a_shells(daemon, command, code):
    assert daemon.cli("run", "--", *command).returncode == code


def test_a_refusal_is_125_and_the_command_never_runs(daemon, policy, folder):
    bad = folder / "bad.yaml"
    bad.write_text("version: 1\nprofiles:\n  - name: x\n    budgets: {cpu_time: 30}\n")
    before = traces()
    for options, complaint, env in [
        (["--policy", bad], "bad.yaml:4", {}),
        (["--policy", policy, "--profile", "large"], "no profile is named", {}),
        (["--user", "root"], "unprivileged", {}),
        (["--report", folder / "no/such/folder"], "--report", {}),
        ([], "no answer from a daemon", {"QUOTAD_SOCKET": "/run/none.sock"}),
    ]:
        done = daemon.cli("run", *options, "--", "touch", folder / "ran", env=daemon.env | env)
        assert (done.returncode, complaint in done.stderr) == (125, True), done.stderr
    assert not (folder / "ran").exists()
    assert traces() == before


def test_streams_arguments_and_environment_pass_through(daemon, folder):
    script = 'cat; printf "%s|" "$@" "$GREETING" "$QUOTAD_SOCKET" "$PWD"; echo problem > /dev/stderr'
    env = daemon.env | {"GREETING": "h\xe9llo"}
    done = daemon.cli(
        "run", "sh", "-c", script, "sh", "--help", "a b", input=b"\xff\0", text=False, env=env, cwd=folder
    )
    assert (done.stdout, done.stderr) == (b"\xff\0" + f"--help|a b|h\xe9llo||{folder}|".encode(), b"problem\n")


def test_signal_dispositions_are_those_of_env(daemon):
    look = "grep -E '^Sig(Blk|Ign)' /proc/self/status"
    assert sh(f"trap '' HUP; {QUOTAD} run -- {look}", env=daemon.env) == sh(f"trap '' HUP; env {look}")
    assert sh(f"{QUOTAD} run -- yes | head -1", env=daemon.env) == "y\n"


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_a_signal_reaches_the_command(daemon, name):
    process = start(daemon, "--", "sh", "-c", f"trap 'echo got it; exit 3' {name}; echo ready; sleep 100 & wait")
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert (process.stdout.read(), process.wait()) == ("got it\n", 3)


def test_a_paused_run_says_so_and_can_be_interrupted(daemon, session):
    process = start(
        daemon, "--session", session, "--", "sh", "-c", "trap '' INT; echo ready; sleep 100", stderr=subprocess.PIPE
    )
    daemon.client.command(session, "pause", "a test")
    assert f"quotad explain {session}" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait(5) == 128 + 9


def test_a_terminal_behaves_as_under_env(daemon, closing):
    terminal = closing(Terminal(daemon.env))
    script = 'trap "echo INT$((++n))" INT; test -t 0 && echo TTY$((1+1)); until read line; do :; done; echo "$line-$n"'
    terminal.type(f"{QUOTAD} run -- bash -c '{script}'\n", until="TTY2")
    terminal.type("\x03", until="INT1")
    terminal.type("\x1a", until="Stopped")
    terminal.type("fg\n", until="quotad run")
    terminal.type("typed\n", until="typed-1")
    terminal.type("echo status$?\n", until="status0")

    terminal.type(
        f"sh -c '{QUOTAD} run -- env PS1=inner\\$\\(\\(1+1\\)\\) bash --norc -i; read x; echo back-$x'\n",
        until="inner2",
    )
    terminal.type("exit\nagain\n", until="back-again")


def test_the_command_cannot_type_into_roots_terminal(daemon, closing):
    terminal = closing(Terminal(daemon.env))
    inject = (
        """/usr/bin/python3 -c 'import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b" "); print("in"+"jected")'"""
    )
    terminal.type(f"{inject}\n", until="injected")
    terminal.type(f"{QUOTAD} run -- {inject}\n", until="Operation not permitted")


def test_the_command_cannot_regain_privilege(daemon, folder):
    shutil.copy("/usr/bin/id", folder / "id")
    (folder / "id").chmod(0o4755)
    assert sh(f"setpriv --reuid 65534 {folder}/id -u") == "0\n"

    done = daemon.cli(
        "run", "--", "sh", "-c", f"{folder}/id -u; id -G; grep -c '^Cap.*0000000000000000' /proc/self/status"
    )
    assert done.stdout == "65534\n65534\n5\n"


def test_the_command_cannot_leave_its_cgroup_or_reach_the_daemon(daemon, session, folder):
    socket_path = daemon.env["QUOTAD_SOCKET"]
    own = f"{cgroup_root()}$(sed -n 's/^0:://p' /proc/self/cgroup)"
    attempts = [
        f"echo $$ > {cgroup_root()}/cgroup.procs",
        f"echo $$ > {own}/../cgroup.procs",
        f"mkdir {own}/inner",
        f"unshare -UrCm sh -c 'mount -t cgroup2 none {folder} && mkdir {folder}/inner'",
        "nsenter --net=/proc/1/ns/net true",
        "ip link set eth0 down",
        f"curl -sS --unix-socket {socket_path} http://quotad/healthz",
        f"kill -0 {os.getpid()}",
    ]
    assert sh(attempts[-2]) == "ok\n"
    script = "; ".join(f"({attempt}) && echo escaped by {number}" for number, attempt in enumerate(attempts))
    assert daemon.run(session, f"{script}; echo done").stdout == "done\n"


def test_a_run_has_the_policys_network_from_its_first_instruction(daemon, session, receiver, v):
    fetch = "curl -sS -m 0.3 --interface eth0 telnet://{} </dev/null; echo $?"
    script = "; ".join(fetch.format(with_port(each[v], receiver.port)) for each in (PRIVATE, PUBLIC))
    assert daemon.run(session, script, network={"allow": ["public"]}).stdout.split()[0] == "7"
    assert [caller[0].removeprefix("::ffff:") for caller in receiver.callers] == [NODE[v]]


def test_a_hundred_starts_that_connect_at_once_leak_nothing(daemon, receiver, wire):
    send = ["bash", "-c", f"echo secret > /dev/udp/{PUBLIC[4]}/{receiver.port}; echo ran"]
    sh(
        f"seq 100 | xargs -P4 -I{{}} {QUOTAD} run -- {subprocess.list2cmdline(send)} | grep -c ran | grep -x 100",
        env=daemon.env,
    )
    assert not wire.saw(b"secret")
    subprocess.run(send, capture_output=True)
    eventually(lambda: wire.saw(b"secret"))


def test_a_retried_job_continues_its_totals_until_it_is_refused(daemon, session):
    profile = {"budgets": {"wall_time": "1s"}, "breaker": {"action": "terminate"}}
    assert [daemon.run(session, "sleep 0.6", **profile).returncode for _ in range(3)] == [0, 124, 125]


@pytest.mark.parametrize("alone", [False, True], ids=["daemon", "alone"])
@pytest.mark.parametrize("ending", ["exit", "TERM", "KILL"])
def test_nothing_is_left_whichever_way_it_ends(daemon, policy, alone, ending):
    daemon.cli("run", "true")
    before = traces()
    options = ["--policy", policy] if alone else []
    process = start(
        daemon, *options, "--", "sh", "-c", "setsid sleep 100 & echo ready; read line", stdin=subprocess.PIPE
    )
    family = psutil.Process(process.pid).children(recursive=True)

    if ending == "exit":
        process.stdin.close()
    else:
        process.send_signal(signal.Signals[f"SIG{ending}"])
    process.wait(10)

    eventually(lambda: not [each for each in family if each.is_running() and each.status() != "zombie"], 10)
    eventually(lambda: traces() == before)


def test_the_command_dies_with_its_private_daemon(daemon, policy):
    before = traces()
    process = start(daemon, "--policy", policy, "--", "sh", "-c", "echo ready; sleep 100")
    (private,) = [
        each for each in psutil.Process(process.pid).children() if "quotad.daemon.standalone" in each.cmdline()
    ]
    private.kill()
    assert process.wait(10) == 125
    assert traces() == before


def test_help_says_that_files_are_not_held(daemon):
    assert "not files" in " ".join(daemon.cli("run", "--help").stdout.split())
