"""The daemon is killed at each step of a trip, or loses its disk. Every trip still finishes, once."""

import itertools
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from tests.lab.boxes import SPIN
from tests.lab.daemon import HAIR_TRIGGER, provoke
from tests.lab.traffic import try_connect
from tests.lab.world import PUBLIC, eventually, sh

STEPS = {
    "cut": "quotad.kernel.meter.Account.follow",
    "freeze": "quotad.daemon.containment.impose",
    "decide": "quotad.daemon.audit.Audit.record",
    "store": "quotad.daemon.audit.Audit._write",
    "read-back": "quotad.daemon.containment._Holding.finish",
    "revoke": "quotad.credentials.vault.Vault._post",
    "verify": "quotad.credentials.vault.Vault.revoke",
    "page": "quotad.alerts.pagerduty.PagerDuty.send",
    "tell-owner": "quotad.alerts.webhook.Webhook.send",
}


def misbehave(receiver, weather):
    """Returns what mends it."""
    sound, turns = receiver.answer, itertools.count()
    receiver.answer = {
        "down": lambda request: None,
        "slow": lambda request: time.sleep(0.3) or sound(request),
        # Every other request is taken, and the reply lost.
        "flapping": lambda request: [sound(request), None][next(turns) % 2 == 0],
    }[weather]
    return lambda: weather == "down" and setattr(receiver, "answer", sound)


def start_doomed(daemon, step):
    return daemon.start([sys.executable, "-m", "tests.lab.crashing", STEPS[step]])


def die_at_step(daemon, cause):
    daemon.process.send_signal(signal.SIGUSR1)
    eventually(lambda: daemon.count("armed"))
    cause()
    assert daemon.process.wait(20) == -signal.SIGKILL


# Nothing is ever sent to a receiver that is down, so there is no such step to die at.
CASES = [
    (step, weather, action)
    for step, actions in zip(STEPS, itertools.cycle([("pause", "terminate"), ("terminate", "pause")]))
    for weather, action in zip(("down", "slow", "flapping"), itertools.cycle(actions))
    if weather != "down" or step not in {"page", "tell-owner"}
]


@pytest.mark.parametrize(("step", "weather", "action"), CASES)
def test_a_trip_finishes_once_wherever_the_daemon_dies(own_daemon, vault, box, pagerduty, owner, step, weather, action):
    daemon = own_daemon(
        issuers={"vault": vault.settings}, receivers={"oncall": pagerduty.settings, "owner": owner.settings}
    )
    daemon.profiles["job"] = HAIR_TRIGGER | {"breaker": {"action": action}}
    daemon.write_policy()
    start_doomed(daemon, step).attach("job", box)
    token = vault.new_token()
    daemon.client.add_credential("job", "vault", token["accessor"], type="accessor")
    menders = [misbehave(receiver, weather) for receiver in (pagerduty, owner)]

    die_at_step(daemon, lambda: provoke(box))
    daemon.start()
    for mend in menders:
        mend()

    eventually(lambda: box.frozen if action == "pause" else box.empty)
    eventually(lambda: daemon.credential_states("job") == ["revoked"] and pagerduty.pages and owner.events)
    assert not vault.accepts(token)
    assert daemon.wait_for_trip("job")["rule"] == "budgets.connections"
    daemon.client.command("job", "close", "settled")
    eventually(lambda: not pagerduty.open and owner.data("trip.resolved"))
    assert (len(pagerduty.pages), owner.kinds) == (1, {"trip.firing": 1, "trip.resolved": 1})
    assert len(daemon.events("job", "tripped")) == 1
    assert daemon.cli("audit", "verify").returncode == 0


def test_a_trip_that_only_the_kernel_knows_of_is_not_undone(own_daemon, box, receiver, pagerduty):
    daemon = own_daemon(receivers={"oncall": pagerduty.settings})
    signals = {"request_burst": {"above": 3, "action": "pause"}}
    start_doomed(daemon, "cut").attach("job", box, network={"allow": ["public"]}, signals=signals)

    die_at_step(daemon, lambda: [provoke(box) for _ in range(10)])
    daemon.start()

    eventually(lambda: box.frozen and pagerduty.pages)
    assert daemon.wait_for_trip("job")["rule"] == "unrecorded"
    assert try_connect(box, PUBLIC[4], receiver.port, seconds=0.2) == "silent"


def test_a_restart_sends_nothing_that_was_already_taken(own_daemon, box, owner):
    daemon = own_daemon(receivers={"owner": owner.settings}).start()
    daemon.attach("job", box, **HAIR_TRIGGER)
    daemon.trip("job", box)
    eventually(
        lambda: (
            owner.taken and 'quotad_outbox_messages{kind="alert",to="owner"} 0' in daemon.client.call("GET", "/metrics")
        )
    )

    daemon.kill()
    daemon.start().settle("job")

    eventually(lambda: owner.data("trip.resolved"))
    assert [request.json["type"] for request in owner.requests] == ["trip.firing", "trip.resolved"]


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_broken_disk_prevents_neither_containment_nor_revocation_nor_the_page(
    own_daemon, vault, box, pagerduty, tmp_path, fault
):
    sh("mkfs.ext4 -q disk.img 8M && mkdir disk && mount -o loop disk.img disk", cwd=tmp_path)
    disk, token = tmp_path / "disk", vault.new_token()
    daemon = own_daemon(
        state_dir=disk / "state", issuers={"vault": vault.settings}, receivers={"oncall": pagerduty.settings}
    )
    daemon.start().attach("job", box, budgets={"cpu_time": "100ms"})
    daemon.client.add_credential("job", "vault", token["accessor"], type="accessor")
    # Nothing that is open for writing can be remounted read-only, but an immutable file refuses writes the same way.
    breaks, mends = {
        "full": (f"for n in 1 2 3; do cat /dev/zero >> {disk}/filler; sync; done", f"rm {disk}/filler"),
        "read-only": (f"chattr +i {disk}/state/*.db {disk}/state/*-wal", f"chattr -i {disk}/state/*"),
    }[fault]
    # Or the journal would have room of its own left.
    with closing(sqlite3.connect(disk / "state/quotad.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    subprocess.run(breaks, shell=True, capture_output=True)

    box.spawn(SPIN)

    try:
        eventually(lambda: box.frozen and not vault.accepts(token) and pagerduty.pages)
        eventually(lambda: "store cannot be written" in str(pagerduty.pages), 15)
    finally:
        sh(mends)
    eventually(lambda: daemon.events("job", "tripped") and len(pagerduty.open) == 1, 15)
    daemon.kill()
    assert daemon.start().credential_states("job") == ["revoked"]
    assert daemon.client.status("job")["state"] == "tripped"
    assert daemon.cli("audit", "verify").returncode == 0
    daemon.kill()
    sh(f"umount -l {disk}")
