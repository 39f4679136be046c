"""The drill, and proof that it notices a guard that is broken behind the daemon's back."""

import json
import socket
import sys

import pytest

from quotad.kernel.cgroup import offered_controllers
from quotad.kernel.mounts import cgroup_root
from quotad.syscalls import load_library
from tests.lab.traffic import try_connect
from tests.lab.world import PRIVATE, eventually, sh, sysctl

NETWORK_GUARDS = {"network.allow_private", "network.allow", "limits.bandwidth"}
NETWORK_GUARDS |= {"budgets.network_sent", "budgets.connections", "budgets.network_received", "network.inbound"}
ALWAYS_THERE = NETWORK_GUARDS | {"budgets.cpu_time", "budgets.wall_time", "budgets.gpu_time"}
ALWAYS_THERE |= {"breaker.action: pause", "breaker.action: terminate", "tools"}


def drill(daemon):
    done, results = daemon.cli("drill", "--json", timeout=400), {}
    for each in json.loads(done.stdout):
        results.setdefault(each["result"], {})[each["guard"]] = each["detail"]
    assert done.returncode == ("failed" in results)
    return results


def sabotaged(daemon, code):
    """Start a daemon that says what it always does, but whose kernel calls are quietly broken."""
    return daemon.start([sys.executable, "-c", f"from quotad.cli.main import main\n{code}\nmain()"])


def attach_xdp_program(link):
    """One that passes everything: `r0 = 2; exit`."""
    libbpf, instructions = load_library("libbpf.so.1"), bytes.fromhex("b700000002000000 9500000000000000")
    program = libbpf.bpf_prog_load(6, b"other", b"GPL", instructions, 2, None)
    assert libbpf.bpf_xdp_attach(socket.if_nametoindex(link), program, 2, None) == 0


def test_every_guard_fires_and_nothing_leaves_the_node_or_stays_behind(own_daemon, box, wire, owner):
    daemon = own_daemon(receivers={"owner": owner.settings}, retention="1s").start()
    daemon.attach("job", box)
    links = sh("ip -br link")

    results = drill(daemon)

    assert results["fired"].keys() >= ALWAYS_THERE, results
    assert "failed" not in results
    for key, controller in (("cpu", "cpu"), ("memory", "memory"), ("pids", "pids"), ("disk_io", "io")):
        assert (
            f"limits.{key}" in results["fired" if controller in offered_controllers(cgroup_root()) else "unavailable"]
        )
    # Canaries send only UDP. Other tests' connections may still be closing.
    assert not [frame for frame in wire.frames() if frame[23 if frame[14] >> 4 == 4 else 20] == socket.IPPROTO_UDP]
    assert (owner.requests, sh("ip -br link"), box.frozen) == ([], links, False)
    assert not list(cgroup_root().glob(f"quotad-{daemon.instance}/*/"))
    assert not [event for event in daemon.client.events() if event["session"] not in (None, "job")]
    assert [each["session"] for each in daemon.client.sessions(include_idle=True)["sessions"]] == ["job"]
    assert "quotad_trips_total{" not in daemon.client.call("GET", "/metrics")
    database = (
        f"import sqlite3; print(*sqlite3.connect('{daemon.state_dir}/quotad.db').execute('SELECT id FROM sessions'))"
    )
    eventually(lambda: sh(f'{sys.executable} -c "{database}"') == "('job',)\n")


def test_the_daemon_drills_at_start_and_a_failure_pages_until_a_drill_passes(own_daemon, pagerduty):
    daemon = own_daemon(receivers={"oncall": pagerduty.settings}, drill_every="1h")
    sabotaged(daemon, "from quotad.kernel import ruleset\nruleset._outbound = lambda *_: ['goto admit']")

    (page,) = eventually(lambda: pagerduty.pages, 60)

    assert page["custom_details"]["details"] == [
        "network.allow_private: the canary could still reach a private address"
    ]
    daemon.kill()
    daemon.start()
    eventually(lambda: not pagerduty.open, 60)


def test_guards_that_only_claim_to_work_fail_the_drill(own_daemon):
    code = """
from quotad.daemon import containment, network
from quotad.kernel import meter, ruleset
containment.impose = lambda *_: None
containment._SHOWS = dict.fromkeys(containment._SHOWS, lambda _: True)
arm = meter.Account.arm
meter.Account.arm = lambda account, *_, **__: arm(account, {}, {}, False)
network.link_bandwidth = lambda *_: 0
ruleset._redirects = lambda _: []
ruleset._inbound = lambda _: ["goto admit"]
"""
    failed = drill(sabotaged(own_daemon(), code))["failed"]
    assert failed.keys() == ALWAYS_THERE - {"network.allow_private"}


def test_a_guard_with_no_positive_control_is_not_called_fired(daemon):
    sysctl("net.ipv4.ip_forward", 0)
    sysctl("net.ipv6.conf.all.forwarding", 0)
    try:
        assert drill(daemon)["unavailable"].keys() >= NETWORK_GUARDS
    finally:
        sysctl("net.ipv4.ip_forward", 1)
        sysctl("net.ipv6.conf.all.forwarding", 1)


def test_a_detached_program_or_a_deleted_rule_is_repaired(own_daemon, box, receiver):
    daemon = own_daemon().start()
    daemon.attach("job", box, network={"allow": ["public"]})

    sh(f"tc filter del dev {box.link} ingress")
    sh(f"nft flush set inet {daemon.table} private4")

    eventually(lambda: len(daemon.events(None, "repaired")) == 2)
    assert "failed" not in drill(daemon)
    assert try_connect(box, PRIVATE[4], receiver.port) == "refused"


@pytest.mark.parametrize("how", ["tc", "xdp"])
def test_a_way_round_netfilter_is_reported(own_daemon, box, how):
    daemon = own_daemon().start()
    daemon.attach("job", box)
    if how == "tc":
        action = "u32 match u8 0 0 action mirred egress redirect dev uplink"
        sh(f"tc filter add dev {box.link} ingress prio 2 protocol ip {action}")
    else:
        attach_xdp_program(box.link)

    assert "round nftables" in drill(daemon)["failed"]["held sandboxes"]
    assert box.frozen
