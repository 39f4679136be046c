"""Signals, judged by what the receiver was sent and by whether the cgroup froze."""

import os
import socket
import time

import pytest

from tests.lab.asking import ask
from tests.lab.traffic import send_datagram, try_connect
from tests.lab.world import PRIVATE, PUBLIC, eventually

ANYWHERE = {"allow": ["public"]}
CASES = {
    "sustained_cpu": ("miner", {"above": f"{60 / os.cpu_count():.2f}%", "for": "1s"}),
    "process_burst": ("fork-storm", {"above": 100, "per": "1s"}),
    "request_burst": ("request-flood", {"above": 100, "per": "1s"}),
    "port_scan": ("fast-scan", {"above": 100, "per": "1s"}),
}


def firing(daemon, session):
    return sorted(each["rule"].removeprefix("signals.") for each in daemon.client.status(session)["signals"])


def dial(box, count, address=PUBLIC[4], ports=(9,)):
    for port in list(ports) * count:
        send_datagram(box, address, port, b"x")


@pytest.mark.parametrize("name", CASES)
def test_a_signal_alerts_with_evidence_then_resolves_and_trips_only_with_an_action(own_daemon, new_box, owner, name):
    daemon, (abuse, threshold) = own_daemon(receivers={"owner": owner.settings}).start(), CASES[name]
    box, bystander = new_box(), new_box()
    daemon.attach("job", box, network=ANYWHERE, signals={name: threshold})
    daemon.client.attach("bystander", profile="job", **bystander.target)

    abuser = box.abuse(abuse, 20)

    (alert,) = eventually(lambda: [each for each in owner.data("signal.firing") if each["rule"] == f"signals.{name}"])
    assert (alert["session"], alert["severity"]) == ("job", "warning")
    assert f"abuse.py {abuse}" in str(alert["details"])
    assert (abuser.poll(), box.frozen) == (None, False)
    (box.cgroup / "cgroup.freeze").write_text("1")
    eventually(lambda: alert["incident"] in str(owner.data("signal.resolved")))
    (box.cgroup / "cgroup.freeze").write_text("0")

    eventually(lambda: name in firing(daemon, "job"))
    daemon.define("job", network=ANYWHERE, signals={name: threshold | {"action": "terminate"}})
    eventually(lambda: box.frozen)
    assert not box.empty, "an edit destroys nothing"
    daemon.client.command("job", "resume", "a test")
    eventually(lambda: box.empty)
    assert daemon.client.status("job")["trip"]["rule"] == f"signals.{name}"
    assert not daemon.events("bystander", "signal")


def test_processes_count_in_nested_cgroups_and_threads_do_not(daemon, session, box):
    daemon.attach(session, box, signals={"process_burst": {"above": 50, "per": "5s", "action": "pause"}})
    threads = "import threading; [threading.Thread().start() for _ in range(500)]"
    assert box.run(f"/usr/bin/python3 -c '{threads}'")[0] == 0
    assert not box.frozen

    (nested := box.cgroup / "a/b/c").mkdir(parents=True)
    box.spawn(f"echo $$ > {nested}/cgroup.procs; for n in $(seq 500); do /bin/true; done")

    assert 50 < daemon.wait_for_trip(session)["used"] < 100


def test_a_scan_counts_distinct_hosts_and_ports_not_connections(daemon, session, box, v):
    daemon.attach(session, box, network=ANYWHERE, signals={"port_scan": {"above": 20}})
    dial(box, 10, PUBLIC[v], range(1, 11))
    assert not firing(daemon, session)
    for host in range(11):
        dial(box, 1, f"203.0.113.{100 + host}" if v == 4 else f"2001:db8:9::{host + 1}")
    assert firing(daemon, session) == ["port_scan"]


def test_a_signal_that_hovers_at_its_threshold_does_not_flap(daemon, session, box):
    daemon.attach(session, box, network=ANYWHERE, signals={"request_burst": {"above": 100, "per": "1s"}})
    for rate in (140, 75, 140, 75):
        for _ in range(10):
            dial(box, rate // 10)
            time.sleep(0.1)
    assert (len(daemon.events(session, "signal")), daemon.events(session, "signal_ended")) == (1, [])
    eventually(lambda: daemon.events(session, "signal_ended"))


def test_ten_thousand_denials_make_one_alert_with_a_count(own_daemon, box, owner):
    daemon = own_daemon(receivers={"owner": owner.settings}).start()
    daemon.attach("job", box)
    with box.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for _ in range(10_000):
            sender.sendto(b"x", (PRIVATE[4], 9))

    (alert,) = eventually(lambda: owner.data("signal.firing"), 10)
    assert (alert["rule"], alert["used"] > 300) == ("signals.denied_burst", True)
    assert f"denied {PRIVATE[4]}:9 (udp) by network.allow_private, tries: " in str(alert["details"])
    time.sleep(0.5)
    assert len(owner.events) == 1


def test_denied_names_count_and_an_outsiders_knocking_does_not(daemon, session, world, box):
    daemon.attach(session, box, signals={"denied_burst": {"above": 10, "action": "pause"}})
    for _ in range(20):
        try_connect(world.internet, box.address[4], 80)
    assert daemon.events(session, "denied")
    assert not box.frozen

    for number in range(11):
        ask(box, f"{number}.other.test")
    eventually(lambda: box.frozen, 10)


def test_several_signals_at_once_page(own_daemon, box, pagerduty):
    daemon = own_daemon(receivers={"oncall": pagerduty.settings}).start()
    signals = {name: {"above": 50, "per": "2s"} for name in ("request_burst", "port_scan")}
    daemon.attach("job", box, network=ANYWHERE, signals=signals)
    dial(box, 60)
    assert firing(daemon, "job") == ["request_burst"]
    time.sleep(0.2)
    assert not pagerduty.requests

    dial(box, 1, ports=range(1000, 1060))

    (page,) = eventually(lambda: pagerduty.pages)
    assert (page["severity"], len(page["custom_details"]["details"])) == ("critical", 2)
    eventually(lambda: not pagerduty.open)


def test_a_signal_survives_a_restart_and_an_override_turns_it_off(own_daemon, box, owner):
    daemon = own_daemon(receivers={"owner": owner.settings}).start()
    daemon.attach("job", box, network=ANYWHERE, signals={"request_burst": {"above": 10, "per": "1m"}})
    dial(box, 20)
    eventually(lambda: owner.events)

    daemon.kill()
    assert firing(daemon.start(), "job") == ["request_burst"]

    daemon.client.override("job", "signals.request_burst", "OFF", ttl="1h", reason="a load test")
    eventually(lambda: owner.kinds == {"signal.firing": 1, "signal.resolved": 1})


def test_what_cannot_be_seen_reads_unavailable(daemon, session, new_box):
    def states(box):
        controls = daemon.attach(session, box, signals={"port_scan": {"action": "pause"}})["sandboxes"][-1]["controls"]
        return [controls[f"signals.{name}"]["state"] for name in ("process_burst", "request_burst", "port_scan")]

    assert states(new_box()) == ["observed", "observed", "enforced"]
    assert states(new_box("tap")) == ["unavailable", "observed", "enforced"]


def test_file_burst_either_fires_or_reads_unavailable(daemon, session, box, tmp_path):
    status = daemon.attach(session, box, signals={"file_burst": {"above": 100}})
    box.run("for n in $(seq 200); do : > $n; done", cwd=tmp_path)
    unavailable = status["sandboxes"][0]["controls"]["signals.file_burst"]["state"] == "unavailable"
    assert firing(daemon, session) == ([] if unavailable else ["file_burst"])
