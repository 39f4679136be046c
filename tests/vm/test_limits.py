"""Hard limits, each against the same program in a sandbox that nobody holds."""

import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from quotad.errors import Refused
from quotad.kernel.mounts import cgroup_root
from tests.lab.boxes import SPIN
from tests.lab.traffic import try_connect
from tests.lab.world import PUBLIC, eventually, sh

HOG = "dd if=/dev/zero of=/dev/null bs=128M count=1"
FORKS = "for n in $(seq 40); do sleep 100 >/dev/null 2>&1 & done"


def cores_used(box, seconds=1.5):
    before, started = box.cpu_seconds(), time.monotonic()
    time.sleep(seconds)
    return (box.cpu_seconds() - before) / (time.monotonic() - started)


def processes(cgroup):
    return len((cgroup / "cgroup.procs").read_text().split())


@contextmanager
def stopped(daemon):
    """What holds meanwhile is the kernel's doing, not a repair."""
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_cpu_is_held_to_its_share(daemon, session, box):
    box.spawn(SPIN)
    assert cores_used(box) > 0.6
    status = daemon.attach(session, box, limits={"cpu": "200m"})
    with stopped(daemon):
        assert cores_used(box) < 0.25
    assert status["sandboxes"][0]["controls"]["limits.cpu"] == {"state": "enforced", "limit": 0.2}


def test_a_memory_hog_is_killed_promptly_and_the_limit_is_named(daemon, session, box):
    assert box.run(HOG)[0] == 0
    daemon.attach(session, box, limits={"memory": "64Mi"})

    assert box.run(f"exec {HOG}")[0] == -9

    assert (box.read("memory.high"), box.read("memory.swap.max")) == ("max", "0")
    assert eventually(lambda: daemon.events(session, "limit_hit"))[0]["rule"] == "limits.memory"
    assert daemon.client.status(session)["sandboxes"][0]["limit_hits"] == {"limits.memory": 1}


def test_forks_stop_at_the_limit_and_the_limit_is_named(daemon, session, new_box):
    unheld, box = new_box(), new_box()
    unheld.run(FORKS)
    assert processes(unheld.cgroup) == 41
    daemon.attach(session, box, limits={"pids": 16})

    assert "fork" in box.run(FORKS)[1].lower()

    assert int(box.read("pids.peak")) == 16
    assert eventually(lambda: daemon.events(session, "limit_hit"))[0]["rule"] == "limits.pids"


def test_disk_io_is_held_through_an_overlay_on_a_partition(daemon, session, box, tmp_path):
    layers = "lowerdir=lower,upperdir=upper,workdir=work"
    sh(f"mkdir lower upper work root && mount -t overlay -o {layers} root root", cwd=tmp_path)

    def seconds(command):
        started = time.monotonic()
        assert box.run(command, cwd=tmp_path / "root")[0] == 0
        return time.monotonic() - started

    copies = ("dd if=/dev/zero of=file bs=1M count=8 conv=fsync", "dd if=file of=/dev/null bs=1M iflag=direct")
    assert max(map(seconds, copies)) < 2
    daemon.attach(session, box, limits={"disk_io": "2MiB/s"})
    assert min(map(seconds, copies)) > 3
    sh(f"umount {tmp_path}/root")


@pytest.mark.parametrize("flag", ["oflag=direct", ""], ids=["direct", "cached"])
def test_disk_written_stops_a_writer(daemon, session, box, tmp_path, flag):
    write = f"dd if=/dev/zero of={tmp_path}/file bs=256k count=1000 {flag} 2>/dev/null"
    assert box.run(f"{write} && rm {tmp_path}/file")[0] == 0
    daemon.attach(session, box, budgets={"disk_written": "32Mi"})

    box.spawn(write)

    eventually(lambda: box.frozen)
    assert 30 << 20 < (tmp_path / "file").stat().st_size < 48 << 20
    assert daemon.wait_for_trip(session)["rule"] == "budgets.disk_written"


def test_isolate_cuts_the_network_and_leaves_a_trickle_of_cpu(daemon, session, box, receiver):
    profile = {"network": {"allow": ["public"]}, "budgets": {"cpu_time": "300ms"}, "breaker": {"action": "isolate"}}
    daemon.attach(session, box, **profile)
    assert try_connect(box, PUBLIC[4], receiver.port) == "open"
    box.spawn(SPIN)

    assert [step["result"] for step in daemon.wait_for_trip(session)["steps"]] == ["done", "done"]

    # A throttled cgroup first pays off what it overran by, which can take longer than any fixed wait.
    throttled_at = box.cpu_seconds()
    eventually(lambda: box.cpu_seconds() > throttled_at, 30)
    assert cores_used(box) < 0.03
    assert not box.frozen
    assert try_connect(box, PUBLIC[4], receiver.port, seconds=0.05) == "silent"
    daemon.client.override(session, "budgets.cpu_time", "1h", ttl="1h", reason="a test")
    daemon.client.command(session, "resume", "a test")
    assert cores_used(box) > 0.6


def test_limits_only_tighten_and_drift_is_repaired(daemon, session, box):
    (cgroup_root() / "cgroup.subtree_control").write_text("+pids +memory")
    (box.cgroup / "pids.max").write_text("10")
    daemon.attach(session, box, limits={"pids": 100, "memory": "64Mi"})
    assert box.read("pids.max") == "10"

    (box.cgroup / "memory.max").write_text("max")

    eventually(lambda: box.read("memory.max") == str(64 << 20))
    assert eventually(lambda: daemon.events(session, "repaired"))[0]["what"] == "memory.max"
    daemon.define(session)
    assert (box.read("pids.max"), box.read("memory.max")) == ("10", "max")


def test_an_override_raises_a_limit_until_it_expires(daemon, session, box):
    daemon.attach(session, box, limits={"memory": "64Mi"})
    daemon.client.override(session, "limits.memory", "256Mi", ttl="5s", reason="a test")
    assert box.run(HOG)[0] == 0
    eventually(lambda: box.read("memory.max") == str(64 << 20))
    assert box.run(f"exec {HOG}")[0] == -9


def test_a_limit_below_present_use_kills_nothing(daemon, session, box):
    daemon.attach(session, box, limits={"memory": "256Mi"})
    holder = box.spawn("dd if=/dev/zero bs=64M count=1 | sleep 100")
    eventually(lambda: int(box.read("memory.current")) > 64 << 20)

    daemon.define(session, limits={"memory": "16Mi"})

    eventually(lambda: box.frozen)
    assert holder.poll() is None
    assert "oom_kill 0" in box.read("memory.events")
    with pytest.raises(Refused, match="already uses"):
        daemon.client.command(session, "resume", "too soon")


def test_limits_on_a_systemd_unit_survive_daemon_reload(daemon, session):
    def knobs_after_reload(unit):
        sh("systemctl daemon-reload")
        # Any change makes systemd write all of a unit's settings again.
        sh(f"systemctl set-property --runtime {unit} CPUWeight=50 IOWeight=50")
        folder = cgroup_root() / "system.slice" / unit
        return [(folder / name).read_text().strip() for name in ("memory.max", "pids.max", "cpu.max")]

    for unit in ("held.service", "direct.service"):
        sh(f"systemd-run --unit {unit} -p DefaultDependencies=no -p PrivateNetwork=yes -p Type=exec sleep 600")
    Path(cgroup_root(), "system.slice/direct.service/memory.max").write_text(str(64 << 20))
    assert knobs_after_reload("direct.service")[0] == "max"

    daemon.define(session, limits={"memory": "64Mi", "pids": 20, "cpu": "500m", "disk_io": "10MiB/s"})
    daemon.client.attach(session, cgroup="/system.slice/held.service", profile=session)
    with stopped(daemon):
        assert knobs_after_reload("held.service") == [str(64 << 20), "20", "50000 100000"]
        assert "wbps=10485760" in Path(cgroup_root(), "system.slice/held.service/io.max").read_text()
    sh("systemctl stop held.service direct.service")


def test_run_holds_a_fork_bomb_and_says_which_limit_it_hit(daemon, session):
    bomb = "bomb() { [ $1 -gt 0 ] && { bomb $(($1 - 1)) & bomb $(($1 - 1)) & wait; } || sleep 1; }; bomb 7"
    done = daemon.run(session, bomb, limits={"pids": 20, "memory": "64Mi"})
    assert "limits.pids was hit" in done.stderr
    assert not Path(daemon.client.status(session)["sandboxes"][0]["cgroup"]).exists()


def test_a_controller_that_is_turned_off_is_turned_on_again(daemon, session, box):
    (inner := box.cgroup / "inner").mkdir()
    (inner / "cgroup.procs").write_text(str(box.pid))
    daemon.attach(session, box, limits={"memory": "64Mi"}, budgets={"disk_written": "1Gi", "wall_time": "1h"})

    (box.cgroup / "cgroup.subtree_control").write_text("-io -memory")

    assert daemon.client.status(session)["state"] == "open"
    eventually(lambda: (inner / "memory.max").exists() and (inner / "memory.max").read_text() == f"{64 << 20}\n")
    daemon.client.command(session, "pause", "a test")
    assert "frozen 1" in (inner / "cgroup.events").read_text()


def test_an_override_below_present_use_is_refused(daemon, session, box):
    daemon.attach(session, box, limits={"memory": "256Mi"})
    box.spawn("dd if=/dev/zero bs=64M count=1 | sleep 100")
    eventually(lambda: int(box.read("memory.current")) > 64 << 20)
    with pytest.raises(Refused, match="already uses"):
        daemon.client.override(session, "limits.memory", "16Mi", ttl="1h", reason="a typo")
    assert (box.frozen, box.read("memory.max")) == (False, str(256 << 20))


@pytest.mark.parametrize(("action", "stopped"), [("pause", "frozen"), ("terminate", "empty")])
def test_an_isolated_session_is_stopped_by_a_stricter_rule(daemon, session, box, action, stopped):
    signals = {"process_burst": {"above": 5, "per": "5m", "action": "isolate"}}
    daemon.attach(session, box, signals=signals, budgets={"wall_time": "8s"}, breaker={"action": action})
    box.spawn("for n in $(seq 10); do /bin/true; done; exec sleep 100")
    assert daemon.wait_for_trip(session)["action"] == "isolate"

    eventually(lambda: getattr(box, stopped))

    assert daemon.events(session, "escalated")[0]["rule"] == "budgets.wall_time"
