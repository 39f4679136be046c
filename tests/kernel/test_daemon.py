"""The daemon's own life: crashes, restarts, reloads, upgrades and removal."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from ctypes import c_uint32, c_uint64
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import quotad
from quotad.errors import Refused
from quotad.kernel import layout, libbpf
from quotad.kernel.mounts import cgroup_root
from quotad.kernel.pins import Pins
from quotad.kernel.slots import Slots
from tests.lab.boxes import SPIN
from tests.lab.churn import leftovers
from tests.lab.daemon import HAIR_TRIGGER, QUOTAD, provoke
from tests.lab.traffic import connect, send_datagram, stops_growing, try_connect, upload
from tests.lab.world import OTHER_PUBLIC, PRIVATE, PUBLIC, eventually, patient, sh

ANYWHERE = {"allow": ["public"]}


def test_guards_hold_through_kill_9_and_a_restart_adopts_them(own_daemon, new_box, receiver, closing):
    daemon = own_daemon().start()
    sender, paused, miner, gone = new_box(), new_box(), new_box(), new_box()
    daemon.attach("sender", sender, network=ANYWHERE, budgets={"network_sent": "1MB"})
    daemon.attach("paused", paused, network=ANYWHERE)
    daemon.attach("miner", miner, budgets={"cpu_time": "300ms"})
    daemon.attach("gone", gone)
    daemon.client.command("paused", "pause", "a test")

    daemon.kill()

    gone.close()
    miner.spawn(SPIN)
    assert try_connect(sender, PRIVATE[4], receiver.port) == "refused"
    upload(closing(connect(sender, PUBLIC[4], receiver.port)), pause=0)
    eventually(lambda: receiver.bytes > 800_000)
    assert stops_growing(lambda: receiver.bytes)
    assert receiver.bytes < 1_000_000
    assert paused.frozen
    assert try_connect(paused, PUBLIC[4], receiver.port, seconds=0.2) == "silent"
    eventually(lambda: miner.cpu_seconds() > 0.5)

    daemon.start()

    eventually(lambda: sender.frozen and miner.frozen)
    assert daemon.wait_for_trip("sender")["rule"] == "budgets.network_sent"
    assert daemon.client.status("miner")["used"]["cpu_time"] == pytest.approx(miner.cpu_seconds(), abs=0.02)
    assert daemon.client.status("gone")["sandboxes"][0]["state"] == "exited"
    assert paused.frozen
    daemon.client.command("paused", "resume", "a test")
    assert try_connect(paused, PUBLIC[4], receiver.port) == "open"


def test_restarts_neither_lose_totals_nor_charge_them_twice(own_daemon, box, receiver):
    daemon = own_daemon().start()
    daemon.attach("job", box, network=ANYWHERE)
    attached = time.monotonic()
    box.spawn(SPIN)
    for number in (signal.SIGKILL, signal.SIGTERM):
        try_connect(box, PUBLIC[4], receiver.port)
        time.sleep(0.3)
        daemon.client.override("job", "budgets.cpu_time", "1h", ttl="1h", reason="saves the session")
        daemon.kill(number)
        daemon.start()
    used = daemon.client.command("job", "pause", "to compare")["used"]

    assert used["connections"] == 2
    assert used["cpu_time"] == pytest.approx(box.cpu_seconds(), abs=0.02)
    assert used["wall_time"] == pytest.approx(time.monotonic() - attached, abs=0.2)


def test_the_lease_cuts_the_network_while_the_daemon_stays_away(own_daemon, new_box, receiver, v):
    daemon = own_daemon(lease="1s").start()
    leased, free = new_box(), new_box()
    daemon.attach("leased", leased, network=ANYWHERE)
    daemon.attach("free", free, network=ANYWHERE, on_daemon_loss="continue")
    time.sleep(1.2)
    assert try_connect(leased, PUBLIC[v], receiver.port) == "open"

    daemon.kill()
    time.sleep(1.1)
    assert try_connect(leased, PUBLIC[v], receiver.port, seconds=0.2) == "silent"
    assert try_connect(free, PUBLIC[v], receiver.port) == "open"

    daemon.start()
    assert try_connect(leased, PUBLIC[v], receiver.port) == "open"


def test_an_upgrade_swaps_the_programs_with_no_gap(own_daemon, box, receiver, wire, tmp_path):
    daemon = own_daemon().start()
    daemon.attach("job", box, network={"allow": [PUBLIC[4]]})
    shutil.copytree(Path(quotad.__file__).parent, tmp_path / "quotad")
    with (tmp_path / "quotad/kernel/bpf/meter.c").open("a") as source:
        source.write("/* The next release. */\n")
    before = sh(f"tc filter show dev {box.link} ingress")
    script = f"""import select, socket, sys, time
sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
for sent in range(1, 200_000):
    sender.sendto(b"secret", ("{PRIVATE[4]}", 9))
    sender.sendto(b"allowed", ("{PUBLIC[4]}", {receiver.port}))
    time.sleep({patient(0.001)})
    if sent >= 3000 and select.select([sys.stdin], [], [], 0)[0]:
        break
print(sent)"""
    sender = box.spawn(f"exec /usr/bin/python3 -c '{script}'", stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    daemon.kill(signal.SIGTERM)
    daemon.start(["env", "-C", tmp_path, sys.executable, "-m", "quotad"])

    assert sender.poll() is None
    sent = int(sender.communicate()[0])
    assert sh(f"tc filter show dev {box.link} ingress") != before
    assert not wire.saw(b"secret")
    assert len(receiver.datagrams) >= sent - 5
    assert daemon.client.status("job")["used"]["network_sent"] == sent * (34 + 35)
    assert len(list(Path(f"/sys/fs/bpf/quotad-{daemon.instance}/v1").glob("*/"))) == 1


# The real daemon, but the old link goes at the worst moment: just after it was seen to be there.
LOSES_THE_RACE = """
from quotad.__main__ import main
from quotad.daemon import leftovers
from quotad.kernel import pool

def surviving_links(record, look=leftovers.surviving_links):
    found = look(record)
    for link in found:
        if link.name.startswith("box") and pool.host_side(name="next"):
            pool.delete_link(link.ifindex)
    return found

leftovers.surviving_links = surviving_links
main()
"""


def test_a_new_link_is_held_though_the_old_one_goes_meanwhile(own_daemon, world, box, receiver):
    daemon = own_daemon().start([sys.executable, "-c", LOSES_THE_RACE])
    daemon.attach("job", box, network={"allow": [PUBLIC[4]]})
    world.node.ip(f"link add next up type veth peer name eth1 netns {box.pid}", "addr add 10.58.0.1/24 dev next")
    box.ip("link set eth1 up", "addr add 10.58.0.2/24 dev eth1", "route replace default via 10.58.0.1")

    daemon.attach("job", box)

    assert box.link not in sh("ip -br link")
    box.ip("neigh flush dev eth1")
    assert try_connect(box, PUBLIC[4], receiver.port) == "open"
    assert try_connect(box, PRIVATE[4], receiver.port) == "refused"


def test_the_policy_is_followed_however_it_is_replaced(own_daemon, box, receiver):
    daemon = own_daemon().start()
    daemon.client.attach("job", **box.target)

    def text(allowed):
        return f"version: 1\nprofiles:\n- name: default\n  network: {{allow: [{allowed}]}}\n"

    def in_place(content):
        daemon.policy.write_text(content)

    def by_rename(content):
        (daemon.folder / "next").write_text(content)
        (daemon.folder / "next").replace(daemon.policy)

    def as_a_configmap(content):
        version = daemon.folder / f"..{time.time_ns()}"
        version.mkdir()
        (version / "policy.yaml").write_text(content)
        for name, target in (("..data", version.name), ("policy.yaml", "..data/policy.yaml")):
            if name == "..data" or not daemon.policy.is_symlink():
                (daemon.folder / "link").symlink_to(target)
                (daemon.folder / "link").replace(daemon.folder / name)

    for replace, allowed in ((in_place, "public"), (by_rename, ""), (as_a_configmap, "public"), (as_a_configmap, "")):
        replace(text(allowed))
        eventually(
            lambda allowed=allowed: try_connect(box, PUBLIC[4], receiver.port) == ("open" if allowed else "refused")
        )


def test_a_bad_policy_leaves_the_last_good_one_and_says_so(own_daemon, new_box, receiver):
    daemon = own_daemon().start()
    box = new_box()
    daemon.attach("job", box, network={"allow": [PUBLIC[4]]})
    good = daemon.policy_text()

    daemon.policy.write_text("version: 1\nprofiles:\n- name: job\n  netwrok: {allow: [public]}\n")
    (rejected,) = eventually(lambda: daemon.events(None, "policy_rejected"))
    assert "policy.yaml:4" in rejected["cause"]

    for restart in (False, True):
        if restart:
            daemon.kill()
            daemon.start()
        assert daemon.has_loaded(good)
        assert "did you mean network?" in daemon.cli("status").stdout
        assert "quotad_policy_valid 0" in daemon.client.call("GET", "/metrics")
        assert try_connect(box, PUBLIC[4], receiver.port) == "open"
        assert try_connect(box, PRIVATE[4], receiver.port) == "refused"

    daemon.write_policy()
    eventually(lambda: "quotad_policy_valid 1" in daemon.client.call("GET", "/metrics"))


def test_serve_refuses_a_bad_first_policy_and_a_second_daemon(own_daemon, daemon):
    fresh = own_daemon()
    fresh.policy.write_text("version: 1\n")
    assert fresh.cli("serve", "--policy", fresh.policy).returncode == 2
    second = daemon.cli("serve", "--policy", daemon.policy)
    assert (second.returncode, "stop it first" in second.stderr) == (1, True)
    assert daemon.client.call("GET", "/readyz") == "ok\n"


def test_a_full_disk_refuses_new_sandboxes_and_holds_the_old(own_daemon, new_box, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    sh(f"mount -t tmpfs -o size=2m full {disk}")
    daemon = own_daemon(state_dir=disk / "state").start()
    box = new_box()
    daemon.attach("job", box, budgets={"cpu_time": "200ms"})
    subprocess.run(f"cat /dev/zero > {disk}/filler", shell=True, capture_output=True)

    box.spawn(SPIN)
    eventually(lambda: box.frozen)
    eventually(lambda: daemon.client.sessions()["daemon"]["faults"])
    with pytest.raises(Refused, match="free some space"):
        daemon.client.attach("another", **new_box().target)

    (disk / "filler").unlink()
    eventually(lambda: daemon.events("job", "tripped"))
    daemon.kill()
    assert daemon.start().client.status("job")["state"] == "tripped"


def test_metrics_and_health_are_served_and_series_stay_flat(own_daemon, new_box):
    daemon = own_daemon(metrics_listen="127.0.0.1:9477").start()

    def get(path):
        with urllib.request.urlopen(f"http://127.0.0.1:9477{path}") as response:
            return response.read().decode()

    def series_after(sessions):
        for _ in range(sessions):
            box = new_box()
            session = daemon.client.attach(box.link, **box.target)["session"]
            try_connect(box, PRIVATE[4], 22)
            daemon.client.command(session, "close", "done")
        families = text_string_to_metric_families(get("/metrics"))
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    assert get("/healthz") == get("/readyz") == "ok\n"
    first, later = series_after(1), series_after(5)
    assert first.keys() == later.keys()
    assert later["quotad_denials_total", "network.allow_private"] == 6
    assert all(json.loads(line)["event"] for line in daemon.log.read_text().splitlines())


def test_a_sandbox_past_the_maximum_is_refused(own_daemon, new_box):
    daemon = own_daemon(max_sandboxes=1).start()
    daemon.client.attach("first", **new_box().target)
    with pytest.raises(Refused, match="QUOTAD_MAX_SANDBOXES"):
        daemon.client.attach("second", **new_box().target)


def test_two_daemons_share_nothing(own_daemon, daemon, session, new_box, receiver, wire):
    other = own_daemon().start()
    ours, theirs = new_box(), new_box()
    daemon.attach(session, ours, network=ANYWHERE)
    other.attach(session, theirs)

    other.kill()
    sh(f"nft delete table inet {other.table}")
    send_datagram(theirs, PUBLIC[4], receiver.port, b"secret")
    assert try_connect(ours, PUBLIC[4], receiver.port) == "open"
    assert not wire.saw(b"secret")


def test_uninstall_releases_everything(own_daemon, box, receiver):
    routes = sh("ip route show table local")
    daemon = own_daemon().start()
    daemon.attach("job", box)
    daemon.client.command("job", "pause", "a test")
    launched = subprocess.Popen([QUOTAD, "run", "--session", "launched", "--", "sleep", "100"], env=daemon.env)
    eventually(lambda: len(daemon.client.sessions()["sessions"]) == 2 and daemon.events("launched", "attached"))
    assert daemon.cli("uninstall", "--yes").returncode == 1
    assert daemon.kill(signal.SIGTERM) == 0

    assert "would be killed" in daemon.cli("uninstall").stdout
    assert box.frozen
    assert daemon.cli("uninstall", "--yes").returncode == 0

    assert launched.wait(5) == 128 + 9
    assert not box.frozen
    assert try_connect(box, PRIVATE[4], receiver.port) == "open"
    assert daemon.table not in sh("nft list tables")
    assert not list(Path("/sys/fs/bpf").glob(f"*{daemon.instance}"))
    assert not list(cgroup_root().glob(f"*{daemon.instance}"))
    assert not [name for _, name in socket.if_nameindex() if name.startswith("qd")]
    assert sh("ip route show table local") == routes
    assert daemon.cli("status").returncode == 3
    assert daemon.start().events("job", "paused")


def test_a_budget_that_was_spent_while_the_daemon_was_away_trips_though_the_sandbox_is_gone(own_daemon, box):
    daemon = own_daemon().start()
    daemon.attach("job", box, **HAIR_TRIGGER)
    daemon.kill()
    provoke(box)
    box.close()
    assert daemon.start().wait_for_trip("job")["rule"] == "budgets.connections"


def fill(pin):
    """Returns what empties it again."""
    if pin.name in {"accounts", "activities"}:
        slots = Slots(pin, layout.Account if pin.name == "accounts" else layout.Activity)
        taken = [slots.claim(str(number))[1] for number in range(layout.MAX_ACCOUNTS)]
        return lambda: [setattr(each, "owner", 0) for each in taken]
    table, is_links = libbpf.open_pin(pin), pin.name == "links"
    keys = [c_uint32(2**30 + each) if is_links else c_uint64(2**60 + each) for each in range(layout.MAX_LINKS)]
    for key in keys[: layout.MAX_LINKS if is_links else layout.MAX_ACCOUNTS]:
        libbpf.update(table, key, layout.Link() if is_links else c_uint32())
    return lambda: [libbpf.delete(table, key) for key in keys]


def test_a_full_map_refuses_a_sandbox_and_leaves_nothing_of_it(own_daemon):
    daemon = own_daemon().start()

    def run():
        return daemon.cli("run", "--", "echo", "ran")

    def refuse_at_each_map():
        assert run().stdout == "ran\n"
        for name in ("accounts", "activities", "cgroups", "links"):
            empty, refused = fill(Pins(Path("/sys/fs/bpf"), daemon.instance).maps / name), run()
            empty()
            assert (refused.returncode, refused.stdout) == (125, "")
            assert "wait for" in refused.stderr, refused.stderr
        assert run().stdout == "ran\n"

    # The daemon opens some descriptors once, on first use. What a refusal leaks would grow with each round.
    refuse_at_each_map()
    before = leftovers(daemon)
    refuse_at_each_map()
    assert leftovers(daemon) == before


def test_the_version_is_in_status_and_the_metrics(daemon, session, box):
    status = daemon.attach(session, box)
    assert status["version"] == daemon.client.sessions()["daemon"]["version"] == quotad.__version__
    for arguments in (["status"], ["status", session]):
        assert f"quotad {quotad.__version__}" in daemon.cli(*arguments).stdout
    assert f'quotad_build_info{{version="{quotad.__version__}"}} 1' in daemon.client.call("GET", "/metrics")


def test_a_policy_is_not_loaded_while_its_writer_has_it_open(own_daemon, box, receiver):
    daemon = own_daemon().start()
    daemon.attach("job", box, network={"allow": [PUBLIC[4]]})
    first_half = "version: 1\nprofiles:\n- name: job\n  network:\n    allow: [public]\n"
    with daemon.policy.open("w") as file:
        print(first_half, end="", file=file, flush=True)
        time.sleep(1.2)
        daemon.process.send_signal(signal.SIGHUP)
        time.sleep(0.3)
        assert try_connect(box, OTHER_PUBLIC[4], receiver.port) == "refused"
        daemon.kill()
        daemon.start()
        assert try_connect(box, OTHER_PUBLIC[4], receiver.port) == "refused"
        assert "open for writing" in daemon.cli("status").stdout
    # Closing it changed neither its size nor its times.
    eventually(lambda: try_connect(box, OTHER_PUBLIC[4], receiver.port) == "open")
