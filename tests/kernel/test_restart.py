"""What happens while the daemon is away, or cannot write, is neither lost nor made up."""

import json
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

from quotad.errors import Refused
from tests.lab.traffic import try_connect
from tests.lab.world import PRIVATE, eventually, sh


@pytest.mark.parametrize("cgroup", ["removed", "emptied"])
def test_a_job_that_ends_during_an_outage_is_not_charged_for_it(own_daemon, new_box, cgroup):
    daemon, short, long = own_daemon().start(), new_box(), new_box()
    started = time.monotonic()
    daemon.attach("short", short, budgets={"wall_time": "1h"})
    daemon.attach("long", long, budgets={"wall_time": "1h"})
    attached = time.monotonic()
    daemon.kill()
    if cgroup == "removed":
        short.close()
    else:
        (short.cgroup / "cgroup.kill").write_text("1")
    ran_for = time.monotonic() - started
    time.sleep(2)

    daemon.start()

    assert daemon.client.status("short")["used"]["wall_time"] <= ran_for
    lived_for = time.monotonic() - attached
    assert lived_for <= daemon.client.status("long")["used"]["wall_time"]


def test_an_idle_job_is_charged_up_to_when_it_was_last_seen(own_daemon, box):
    daemon = own_daemon().start()
    daemon.attach("job", box)
    time.sleep(10)
    daemon.kill()
    box.close()
    # Totals are saved every 4 s, but an idle session's only once.
    assert daemon.start().client.status("job")["used"]["wall_time"] > 6


def test_a_link_that_is_plugged_in_during_an_outage_is_closed(own_daemon, world, box, receiver):
    daemon = own_daemon().start()
    daemon.attach("job", box)
    daemon.kill()
    world.node.ip(f"link add unseen up type veth peer name eth1 netns {box.pid}", "addr add 10.58.0.1/24 dev unseen")
    box.ip("link set eth1 up", "addr add 10.58.0.2/24 dev eth1", "route replace default via 10.58.0.1")
    assert try_connect(box, PRIVATE[4], receiver.port) == "open"

    daemon.start()

    assert try_connect(box, PRIVATE[4], receiver.port, seconds=0.2) == "silent"
    assert daemon.events("job", "link_closed")[0]["link"] == "unseen"


@pytest.fixture(params=["tmpfs", "ext4"])
def small_disk(request, world, tmp_path):
    mount = {"tmpfs": "mount -t tmpfs -o size=16m small", "ext4": "mkfs.ext4 -q image 24M && mount -o loop image"}
    sh(f"mkdir disk && {mount[request.param]} disk", cwd=tmp_path)
    return tmp_path / "disk"


def fill(daemon, disk):
    # Or SQLite's log would have room of its own left.
    with closing(sqlite3.connect(daemon.state_dir / "quotad.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    subprocess.run(f"for n in 1 2 3; do cat /dev/zero >> {disk}/filler; sync -f {disk}; done 2>&-", shell=True)


@pytest.mark.parametrize(("command", "state"), [("terminate", "tripped"), ("close", "closed")])
def test_a_stop_is_stored_on_a_full_disk(own_daemon, small_disk, new_box, vault, command, state):
    daemon = own_daemon(state_dir=small_disk / "state", issuers={"vault": vault.settings}).start()
    token, box = vault.new_token(), new_box()
    daemon.client.add_credential("job", "vault", token["accessor"], type="accessor")
    vault.process.send_signal(signal.SIGSTOP)
    try:
        fill(daemon, small_disk)
        assert daemon.cli(command, "job", "--reason", "on a full disk").returncode == 0
        with pytest.raises(Refused, match="free some space"):
            daemon.client.attach("another", **box.target)
        daemon.kill()
    finally:
        vault.process.send_signal(signal.SIGCONT)
        (small_disk / "filler").unlink()

    assert daemon.start().client.status("job")["state"] == state
    with pytest.raises(Refused, match=state):
        daemon.client.attach("job", **box.target)
    eventually(lambda: not vault.accepts(token))
    assert "on a full disk" in json.dumps(daemon.client.events("job"))
    assert daemon.cli("audit", "verify").returncode == 0


def test_a_stop_that_cannot_be_stored_is_carried_out_and_says_so(own_daemon, box):
    daemon = own_daemon().start()
    daemon.attach("job", box)
    with closing(sqlite3.connect(daemon.state_dir / "quotad.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        done = daemon.cli("terminate", "job", "--reason", "a test")
    assert (done.returncode, box.empty) == (1, True)
    assert "store: failed" in done.stdout
