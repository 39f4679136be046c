"""Real sandboxes under one fault after another, judged from outside. `make soak` runs many more rounds."""

import os
import sqlite3
import time
from contextlib import closing

import pytest

from quotad.errors import Refused
from tests.lab import faults
from tests.lab.boxes import SPIN, Box
from tests.lab.churn import come_and_go, leftovers
from tests.lab.daemon import HAIR_TRIGGER
from tests.lab.traffic import send_datagram, try_connect
from tests.lab.vm import inside_vm
from tests.lab.world import PUBLIC, eventually

ROUNDS = int(os.environ.get("FAULT_ROUNDS", "3" if inside_vm() else "16"))
SEED = int(os.environ.get("FAULT_SEED", "1"))


def test_nothing_leaks_runs_or_is_lost_under_faults(world, own_daemon, tmp_path):
    print(f"SEED={SEED}")
    with closing(faults.Siege(world, own_daemon, tmp_path, SEED)) as siege:
        with closing(Box(world)) as unheld:
            for address in faults.FORBIDDEN:
                send_datagram(unheld, address, siege.forbidden.port, b"unheld")
            eventually(lambda: len(siege.forbidden.datagrams) == len(faults.FORBIDDEN))

        siege.run(ROUNDS)

        assert set(siege.forbidden.datagrams) == {b"unheld"}
        assert siege.allowed.datagrams
        assert siege.provider.requests
        for mark in (f"{name};".encode() for name in siege.names):
            assert sum(len(each) + 28 for each in siege.allowed.datagrams if each.startswith(mark)) <= faults.BYTES
            assert sum(mark in each.body for each in siege.provider.requests) <= faults.DIMES
        for name in siege.tripped:
            mark = f"credential-of-{name};".encode()
            eventually(lambda mark=mark: any(mark in each.body for each in siege.issuer.taken), 90)
            eventually(lambda name=name: name in {each["session"] for each in siege.owner.data("trip.firing")}, 90)
            assert len(siege.daemon.events(name, "tripped")) == 1
        assert siege.daemon.cli("audit", "verify").returncode == 0


def test_sessions_that_come_and_go_leave_nothing_behind(own_daemon):
    daemon = own_daemon().start()
    daemon.define("job", budgets={"cpu_time": "1h"}, network={"allow": ["pypi.org"]})
    come_and_go(daemon, "job", 16)
    before = leftovers(daemon)
    come_and_go(daemon, "job", 100)
    time.sleep(0.5)
    assert {name: count for name, count in leftovers(daemon).items() if count > before[name]} == {}, before
    assert not daemon.count("link_closed")


@pytest.mark.parametrize("damaged_from", [0, 8192], ids=["header", "pages"])
def test_a_corrupt_database_is_kept_aside_and_releases_nothing(own_daemon, new_box, owner, receiver, damaged_from):
    daemon, tripped, running = own_daemon(receivers={"owner": owner.settings}).start(), new_box(), new_box()
    daemon.attach("tripped", tripped, **HAIR_TRIGGER)
    daemon.trip("tripped", tripped)
    daemon.attach("running", running, network={"allow": ["public"]}, on_daemon_loss="continue")
    running.spawn(SPIN)
    assert try_connect(running, PUBLIC[4], receiver.port) == "open"
    daemon.kill()
    with closing(sqlite3.connect(database := daemon.state_dir / "quotad.db")) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    sound = database.read_bytes()
    database.write_bytes(damaged := sound[:damaged_from].ljust(len(sound), b"\xaa"))

    daemon.start()

    eventually(lambda: "corrupt" in str(owner.data("node.firing")))
    eventually(lambda: tripped.frozen and running.frozen)
    assert try_connect(running, PUBLIC[4], receiver.port, seconds=0.2) == "silent"
    with pytest.raises(Refused, match="corrupt"):
        daemon.attach("tripped", new_box())
    (kept,) = daemon.state_dir.glob("corrupt-*")
    assert (kept / "quotad.db").read_bytes() == damaged

    daemon.kill()
    for path in daemon.state_dir.glob("quotad.db*"):
        path.unlink()
    database.write_bytes(sound)
    kept.rename(daemon.folder / kept.name)
    daemon.start().client.command("running", "resume", "restored")
    assert (try_connect(running, PUBLIC[4], receiver.port), running.frozen, tripped.frozen) == (
        "open",
        False,
        True,
    )
