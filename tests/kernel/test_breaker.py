"""On-call's commands, policy edits, and what is admitted."""

import json
import signal
import subprocess
import sys
import time

import pytest

from quotad.errors import BadInput, NotFound, Refused
from quotad.kernel.cgroup import offered_controllers
from quotad.kernel.mounts import cgroup_root
from tests.lab.boxes import SPIN, new_cgroup
from tests.lab.daemon import HAIR_TRIGGER, QUOTAD, Daemon, provoke
from tests.lab.traffic import connect, stops_growing, try_connect, upload
from tests.lab.world import PUBLIC, eventually


def test_pause_stops_cpu_and_bytes_and_resume_keeps_the_connection(daemon, session, box, receiver, closing, v):
    daemon.attach(session, box, network={"allow": ["public"]})
    box.spawn(SPIN)
    upload(closing(connect(box, PUBLIC[v], receiver.port)))
    assert not stops_growing(lambda: receiver.bytes)

    paused = daemon.cli("pause", session, "--reason", "looks odd", "--json")
    assert [step["result"] for step in json.loads(paused.stdout)["steps"]] == ["done", "done"]
    assert stops_growing(lambda: (receiver.bytes, box.cpu_seconds()))

    assert daemon.cli("resume", session, "--reason", "fine after all").returncode == 0
    before = receiver.bytes, box.cpu_seconds()
    eventually(lambda: receiver.bytes > before[0] and box.cpu_seconds() > before[1])
    assert len(receiver.connections) == 1
    (event,) = daemon.events(session, "paused")
    assert event["reason"] == "looks odd"
    assert event["by"].endswith("root")
    assert event["policy_sha256"] == daemon.client.status(session)["policy_sha256"]


def test_terminate_kills_a_frozen_tree_and_keeps_the_workspace(daemon, session, box, new_box, tmp_path):
    daemon.attach(session, box)
    nested = box.cgroup / "nested"
    nested.mkdir()
    child = box.spawn(
        f"echo work > {tmp_path}/result; trap '' TERM; echo $$ > {nested}/cgroup.procs; sleep 100 & {SPIN}"
    )
    eventually(lambda: (nested / "cgroup.procs").read_text())
    daemon.client.command(session, "pause", "first")

    assert daemon.cli("terminate", session, "--reason", "abuse").returncode == 0

    assert box.empty
    assert child.wait() == -9
    assert (tmp_path / "result").read_text() == "work\n"
    assert box.spawn("sleep 100").wait(5) == -9
    with pytest.raises(Refused, match="tripped"):
        daemon.attach(session, new_box())


def test_terminate_after_kills_what_nobody_came_for(daemon, session, box):
    daemon.attach(session, box, budgets={"wall_time": "100ms"}, breaker={"terminate_after": "1s"})
    eventually(lambda: box.frozen)
    time.sleep(0.5)
    assert not box.empty

    eventually(lambda: box.empty)
    assert daemon.client.status(session)["trip"]["action"] == "terminate"


def test_close_ends_a_session_for_good(daemon, session, box, new_box):
    daemon.attach(session, box)
    assert daemon.client.command(session, "close", "done")["state"] == "closed"
    assert box.empty
    with pytest.raises(Refused, match="closed"):
        daemon.attach(session, new_box())
    assert daemon.cli("resume", session, "--reason", "x").returncode == 1


def test_an_expired_override_pauses_a_session_that_relied_on_it(daemon, session, box):
    daemon.attach(session, box, budgets={"cpu_time": "100ms"}, breaker={"action": "terminate"})
    daemon.client.override(session, "budgets.cpu_time", "1h", ttl="1s", reason="a test")
    box.spawn(SPIN)

    eventually(lambda: box.frozen)
    assert box.cpu_seconds() > 0.4
    assert not box.empty


def test_an_edit_that_puts_a_session_over_budget_destroys_nothing(daemon, session, box):
    daemon.attach(session, box)
    time.sleep(0.2)

    daemon.define(session, budgets={"wall_time": "100ms"}, breaker={"action": "terminate", "terminate_after": "100ms"})

    eventually(lambda: box.frozen)
    time.sleep(0.5)
    assert not box.empty
    daemon.define(session)
    daemon.client.command(session, "resume", "the edit was a mistake")
    assert not box.frozen


def test_an_edit_cannot_bring_a_termination_forward(daemon, session, box):
    daemon.attach(session, box, budgets={"wall_time": "100ms"})
    eventually(lambda: box.frozen)
    daemon.define(session, budgets={"wall_time": "100ms"}, breaker={"terminate_after": "10ms"})
    time.sleep(0.3)
    assert not box.empty


def test_a_thaw_behind_the_daemons_back_is_undone(daemon, session, box):
    daemon.attach(session, box)
    daemon.client.command(session, "pause", "a test")
    (box.cgroup / "cgroup.freeze").write_text("0")
    eventually(lambda: box.read("cgroup.freeze") == "1")
    assert daemon.events(session, "repaired")[0]["what"] == "cgroup.freeze"


def test_attach_is_idempotent_by_pid_and_by_cgroup(daemon, session, box):
    daemon.define(session)
    ways = [
        ("--pid", box.pid),
        ("--pid", box.pid),
        ("--cgroup", box.cgroup),
        ("--cgroup", f"/{box.cgroup.name}", "--link", box.link),
    ]
    answers = [
        daemon.cli("attach", "--session", session, "--label", f"profile={session}", *way, "--json") for way in ways
    ]

    assert len({json.loads(answer.stdout)["sandbox"] for answer in answers}) == 1
    (sandbox,) = daemon.client.status(session)["sandboxes"]
    assert (sandbox["links"], sandbox["addresses"]) == ([box.link], list(box.address.values()))
    with pytest.raises(Refused, match="already held"):
        daemon.client.attach("another", **box.target)


def test_a_sandbox_on_the_nodes_network_is_refused(daemon, session, box):
    cgroup = new_cgroup("host-network")
    with subprocess.Popen(["sleep", "100"]) as process:
        try:
            (cgroup / "cgroup.procs").write_text(str(process.pid))
            refused = daemon.cli("attach", "--session", session, "--pid", process.pid)
            assert refused.returncode == 1
            assert "shares the node's network" in refused.stderr

            (box.cgroup / "cgroup.procs").write_text(str(process.pid))
            with pytest.raises(Refused, match="shares the node's network"):
                daemon.attach(session, box)
        finally:
            process.kill()
    cgroup.rmdir()
    with pytest.raises(NotFound):
        daemon.client.status(session)


def test_a_link_that_cannot_be_held_refuses_the_sandbox(daemon, session, world, box):
    world.internet.ip(f"link add bypass type veth peer name eth1 netns {box.pid}")
    with pytest.raises(Refused, match=r"'eth1'.*does not end on this node"):
        daemon.attach(session, box)


def test_a_claim_to_someone_elses_address_refuses_the_sandbox(daemon, session, box):
    box.ip(f"addr add {PUBLIC[4]} dev eth0")
    with pytest.raises(Refused, match=f"does not route {PUBLIC[4]}"):
        daemon.attach(session, box)


def test_a_failed_attach_leaves_the_sandbox_as_it_was(daemon, session, world, box, receiver):
    world.node.sh(f"tc qdisc add dev {box.link} ingress")
    with pytest.raises(Refused, match="clsact"):
        daemon.attach(session, box)
    assert try_connect(box, PUBLIC[4], receiver.port) == "open"


@pytest.mark.parametrize(
    ("controller", "profile"),
    [
        ("cpu", {"limits": {"cpu": 1}}),
        ("cpu", {"breaker": {"action": "isolate"}}),
        ("memory", {"limits": {"memory": "64Mi"}}),
        ("pids", {"limits": {"pids": 64}}),
        ("io", {"budgets": {"disk_written": "1Gi"}}),
    ],
)
def test_a_profile_runs_only_where_its_controller_is(daemon, session, controller, profile):
    done = daemon.run(session, "echo ran", **profile)
    if controller in offered_controllers(cgroup_root()):
        assert (done.returncode, done.stdout) == (0, "ran\n")
    else:
        assert (done.returncode, done.stdout) == (125, "")
        assert "systemd.unified_cgroup_hierarchy=1" in done.stderr


def test_root_in_a_sandbox_cannot_use_the_admin_socket(daemon, session, box):
    def status():
        asking = box.spawn(
            f"exec {QUOTAD} status", env=daemon.env, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        return asking.communicate()[1], asking.returncode

    assert status() == ("", 0)
    daemon.attach(session, box)
    assert status() == ("quotad: a process in a sandbox may not use the admin API\n", 1)


def test_bad_commands_change_nothing(daemon, session, box):
    daemon.attach(session, box)
    for rule, value, ttl, complaint in [
        ("budgets.cpu_time", "30", "1h", "needs a unit"),
        ("limits.memory", "512m", "1h", "ambiguous"),
        ("mode", "observe", "1h", "cannot be overridden"),
        ("network.allow", "10.0.0.1", "1h", "allow_private"),
        ("network.allow", "x.test; flush ruleset", "1h", "not an address"),
        ("budgets.cpu_time", "1h", "60", "needs a unit"),
        ("budgets.cpu_time", "1h", "1000d", "at most 30 days"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            daemon.client.override(session, rule, value, ttl=ttl, reason="a test")
    assert daemon.cli("pause", session, "--reason", " ").returncode == 2
    assert daemon.cli("pause", "nobody-has-this-id", "--reason", "x").returncode == 1
    assert daemon.cli("attach", "--session", "a b\n", "--pid", box.pid).returncode == 2
    assert daemon.client.status(session)["overrides"] == []
    assert not box.frozen


def test_text_from_users_cannot_drive_the_terminal(daemon, box):
    hostile = "\x1b[2J\x07\r\u202e'; DROP TABLE events; --"
    daemon.client.attach("team/job:1", labels={"note": hostile}, **box.target)
    daemon.client.command("team/job:1", "pause", hostile)

    for command in ("status", "events"):
        shown = daemon.cli(command, "team/job:1").stdout
        assert "DROP TABLE" in shown
        assert shown.replace("\n", "").isprintable()


STORE_FAILS = """
import signal, sqlite3
from quotad.__main__ import main
from quotad.store.database import Store

def fail(*_):
    raise sqlite3.OperationalError("disk I/O error")

signal.signal(signal.SIGUSR1, lambda *_: setattr(Store, "credentials", fail))
main()
"""


def test_a_sandbox_is_killed_though_the_record_of_its_trip_fails(world, box, owner, closing):
    daemon = closing(Daemon(receivers={"owner": owner.settings})).start([sys.executable, "-c", STORE_FAILS])
    daemon.attach("job", box, **HAIR_TRIGGER, breaker={"action": "terminate"})
    daemon.process.send_signal(signal.SIGUSR1)
    daemon.client.call("GET", "/healthz")
    provoke(box)
    eventually(lambda: box.empty)
    assert "disk I/O error" in daemon.log.read_text()
