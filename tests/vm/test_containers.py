"""Real runc, gVisor, Podman and Docker, on an image built here."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.lab.boxes import SPIN
from tests.lab.containers import build_bundle, build_image, hook
from tests.lab.daemon import QUOTAD
from tests.lab.traffic import stops_growing
from tests.lab.world import PRIVATE, PUBLIC, eventually, patient, sh

RUNTIMES = {"runc": "runc", "gvisor": "runsc"}
PROFILE = {"network": {"allow": [PUBLIC[4]]}, "limits": {"memory": "512Mi", "pids": 16}}


def attempt(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=patient(30))
    return done.returncode, done.stdout + done.stderr


def probe(port):
    """A container's first instructions. It prints the hosts that it reached."""
    hosts = f"{PRIVATE[4]} {PUBLIC[4]}"
    return f"for host in {hosts}; do echo hello | nc -w 20 $host {port} && echo reached $host; done; echo ended"


def reached(outcome):
    assert "ended" in outcome[1], outcome
    return [line.split()[1] for line in outcome[1].splitlines() if line.startswith("reached")]


def annotations(session):
    return {"quotad.session": session, "quotad.label.profile": session}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_hook_holds_a_container_before_its_first_instruction(daemon, session, new_box, receiver, tmp_path, runtime):
    daemon.define(session, **PROFILE)
    held = {"annotations": annotations(session), "hooks": {"createRuntime": [hook(daemon.client.socket_path)]}}

    def run(name, **changes):
        bundle = build_bundle(tmp_path / name, probe(receiver.port), new_box(), **changes)
        return attempt(f"{RUNTIMES[runtime]} run --bundle {bundle} {name}")

    assert reached(run("unheld")) == [PRIVATE[4], PUBLIC[4]]
    assert reached(run("held", **held)) == [PUBLIC[4]]
    assert len(receiver.connections) == 3

    (sandbox,) = daemon.client.status(session)["sandboxes"]
    assert sandbox["runtime"] == ("gvisor" if runtime == "gvisor" else "process")
    assert sandbox["controls"]["limits.pids"]["state"] == ("unavailable" if runtime == "gvisor" else "enforced")

    code, printed = run("no-daemon", hooks={"createRuntime": [hook("/run/none.sock")]})
    assert code != 0
    assert "no answer from a daemon" in printed
    assert len(receiver.connections) == 3


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_container_that_mines_is_paused_then_terminated(daemon, session, box, tmp_path, runtime):
    program = RUNTIMES[runtime]
    bundle = build_bundle(tmp_path, SPIN, box)
    subprocess.run([program, "create", "--bundle", bundle, "miner"], stdin=subprocess.DEVNULL, check=True)
    daemon.define(session, budgets={"cpu_time": "4s"})
    pid = json.loads(sh(f"{program} state miner"))["pid"]

    (sandbox,) = daemon.client.attach(session, pid=pid, profile=session)["sandboxes"]
    sh(f"{program} start miner")

    assert (sandbox["links"], Path(sandbox["cgroup"]).name) == ([box.link], f"container-{box.pid}")
    daemon.wait_for_trip(session)
    assert stops_growing(Path(sandbox["cgroup"], "cpu.stat").read_text, seconds=0.1)
    daemon.client.command(session, "terminate", "a test")
    assert "populated 0" in Path(sandbox["cgroup"], "cgroup.events").read_text()
    sh(f"{program} delete --force miner")


@pytest.fixture
def engine_leftovers(world):
    """The engines change the node's firewall, and leave it so."""
    yield
    sh("iptables -P FORWARD ACCEPT; iptables -F; iptables -t nat -F")


def test_podman_holds_annotated_containers_through_its_hooks_folder(
    daemon, session, receiver, tmp_path, engine_leftovers
):
    daemon.define(session, **PROFILE)
    shipped = json.loads(Path("deploy/oci-hook.json").read_text())
    (tmp_path / "quotad.json").write_text(json.dumps(shipped | {"hook": hook(daemon.client.socket_path)}))
    podman = (
        f"podman --root {tmp_path}/root --storage-driver vfs --runtime runc --cgroup-manager cgroupfs "
        f"--events-backend none --hooks-dir {tmp_path}"
    )
    sh(f"{podman} import {build_image(tmp_path)} probe")
    marks = " ".join(f"--annotation {key}={value}" for key, value in annotations(session).items())

    def run(options):
        return attempt(f"{podman} run --rm --ulimit host {options} probe /bin/sh -c '{probe(receiver.port)}'")

    assert reached(run("")) == [PRIVATE[4], PUBLIC[4]]
    assert reached(run(marks)) == [PUBLIC[4]]
    code, printed = run(f"{marks} --network host")
    assert code != 0
    assert "shares the node's network" in printed
    assert len(receiver.connections) == 3


def test_docker_holds_containers_through_the_runtime_wrapper(daemon, session, receiver, tmp_path, engine_leftovers):
    daemon.define(session, **PROFILE)
    wrapper = {"path": QUOTAD, "runtimeArgs": ["oci-runtime", "--profile", session, "runc"]}
    settings = {"runtimes": {"quotad": wrapper}, "data-root": f"{tmp_path}/root", "storage-driver": "vfs"}
    (tmp_path / "daemon.json").write_text(json.dumps(settings | {"exec-opts": ["native.cgroupdriver=cgroupfs"]}))
    with (tmp_path / "log").open("w") as log:
        command = ["/usr/sbin/dockerd", "--config-file", tmp_path / "daemon.json"]
        engine = subprocess.Popen(command, env=daemon.env, stdout=log, stderr=log)

    def run(options):
        return attempt(f"docker run --rm {options} probe /bin/sh -c '{probe(receiver.port)}'")

    try:
        eventually(lambda: engine.poll() is not None or attempt("docker version")[0] == 0, 20)
        assert engine.poll() is None, (tmp_path / "log").read_text()
        sh(f"docker import {build_image(tmp_path)} probe")
        assert reached(run("")) == [PRIVATE[4], PUBLIC[4]]
        rules = sh("iptables -S; iptables -t nat -S")

        assert reached(run("--runtime quotad")) == [PUBLIC[4]]

        assert sh("iptables -S; iptables -t nat -S") == rules
        code, printed = run("--runtime quotad --network host")
        assert code != 0
        assert "shares the node's network" in printed
        assert len(receiver.connections) == 3
    finally:
        engine.terminate()
        engine.wait()
