"""explain, top, plan and the audit trail."""

import json
import sqlite3
import time

import pytest

from quotad.errors import NotFound
from tests.lab.asking import curl
from tests.lab.boxes import SPIN
from tests.lab.daemon import HAIR_TRIGGER, QUOTAD
from tests.lab.terminal import Terminal
from tests.lab.traffic import connect, try_connect
from tests.lab.world import OTHER_PUBLIC, PRIVATE, PUBLIC, eventually


@pytest.mark.parametrize("action", ["pause", "terminate"])
def test_explain_tells_the_story_with_the_evidence(daemon, session, box, site, receiver, action):
    network = {"allow": ["allowed.test", OTHER_PUBLIC[4]]}
    daemon.attach(session, box, network=network, budgets={"cpu_time": "500ms"}, breaker={"action": action})
    curl(box, site, "https://allowed.test/")
    with connect(box, OTHER_PUBLIC[4], receiver.port) as connection:
        connection.sendall(bytes(300_000))
        eventually(lambda: receiver.bytes == 300_000)
    try_connect(box, PRIVATE[4], 5432)
    box.spawn(f"exec sh -c '{SPIN}' miner --password hunter2 https://me:hunter2@pool.test \"$(printf '\\033[2J')\"")

    evidence = eventually(lambda: daemon.wait_for_trip(session)["evidence"])

    story = daemon.cli("explain", session).stdout
    assert "miner --password *** https://***@pool.test" in evidence["processes"][0]["command"]
    assert evidence["destinations"][0]["sent"] > 300_000
    line = next(number for number, text in enumerate(daemon.policy_text().splitlines(), 1) if "cpu_time" in text)
    for part in (
        f"policy.yaml:{line}",
        "miner --password",
        f"to {OTHER_PUBLIC[4]}:{receiver.port}: ",
        f"to {PUBLIC[4]}:443 (allowed.test): ",
        f"denied {PRIVATE[4]}:5432 by network.allow_private",
        f"quotad override {session} budgets.cpu_time",
    ):
        assert part in story
    assert story.index(" attached ") < story.index(" warning ") < story.rindex(" tripped ")
    assert story.replace("\n", "").isprintable()
    assert b"hunter2" not in daemon.everything_kept()


def test_top_shows_the_most_urgent_first_and_follows_changes(own_daemon, new_box, closing):
    daemon = own_daemon().start()
    daemon.attach("calm", new_box(), budgets={"wall_time": "10h"})
    daemon.attach("halfway", box := new_box(), budgets={"connections": 2})
    try_connect(box, PRIVATE[4], 22)

    _, first, second, *_ = daemon.cli("top").stdout.splitlines()
    assert first.split() == ["halfway", "open", "connections", "█" * 6 + "░" * 6, "1", "of", "2"]
    assert second.split()[0] == "calm"

    terminal = closing(Terminal(daemon.env | {"LANG": "C.UTF-8", "COLUMNS": "120"}))
    terminal.type(f"TERM=xterm {QUOTAD} top\n", until="halfway")
    daemon.client.command("calm", "terminate", "a test")
    terminal.type("", until="tripped")
    terminal.type("\x03", until="\x1b[?1049l")
    terminal.type("echo status$?\n", until="status0")


def test_plan_names_who_would_trip_and_changes_nothing(own_daemon, new_box, tmp_path):
    daemon, boxes = own_daemon().start(), {name: new_box() for name in ("over", "under", "same")}
    for name, box in boxes.items():
        daemon.attach(name, box)
    time.sleep(0.1)
    daemon.profiles |= {"over": {"budgets": {"wall_time": "50ms"}}, "under": {"budgets": {"wall_time": "1h"}}}
    (tmp_path / "next.yaml").write_text(daemon.policy_text())

    planned = daemon.cli("policy", "plan", tmp_path / "next.yaml", "--json")

    assert planned.returncode == 1
    outcomes = {each["session"]: each["outcome"] for each in json.loads(planned.stdout)}
    assert outcomes == {"over": "trips", "under": "changes", "same": "unchanged"}
    assert "budgets.wall_time" in daemon.cli("policy", "plan", tmp_path / "next.yaml").stdout
    assert daemon.cli("policy", "plan", daemon.policy).returncode == 0
    assert not boxes["over"].frozen
    daemon.reload()
    daemon.wait_for_trip("over")
    assert [name for name, box in boxes.items() if box.frozen] == ["over"]


@pytest.mark.parametrize(
    ("tampering", "complaint"),
    [
        ("UPDATE events SET data = replace(data, 'looks odd', 'routine')", "it was changed"),
        ("DELETE FROM events WHERE seq = 3", "after event 2"),
        ("DELETE FROM events WHERE seq < 3", "its start was removed"),
        ("DELETE FROM events WHERE seq > 3", "its end was removed"),
    ],
    ids=["changed", "middle", "start", "end"],
)
def test_tampering_with_the_trail_shows(own_daemon, box, tampering, complaint):
    daemon = own_daemon().start()
    daemon.attach("job", box)
    daemon.client.command("job", "pause", "looks odd")
    assert daemon.cli("audit", "verify").stdout.startswith("intact: events 1 to")

    with sqlite3.connect(daemon.state_dir / "quotad.db") as database:
        database.execute(tampering)
    database.close()

    verdict = daemon.cli("audit", "verify")
    assert (verdict.returncode, complaint in verdict.stderr) == (1, True), verdict.stderr


def test_an_export_is_verified_with_no_daemon(own_daemon, box, tmp_path):
    daemon, file = own_daemon().start(), tmp_path / "trail.jsonl"
    daemon.attach("job", box)
    first = daemon.cli("audit", "export").stdout
    for number in range(600):
        daemon.client.command("job", "pause", f"r\u00e9ason {number}")
    rest = daemon.cli("audit", "export", "--after", json.loads(first.splitlines()[-1])["seq"]).stdout
    daemon.kill()

    file.write_bytes((first + rest).replace("\n", "\r\n").encode("utf-8-sig"))
    assert json.loads(daemon.cli("audit", "verify", file, "--json").stdout)["last"] > 1200
    file.write_text(first + rest.replace("ason 599", "ason 0"))
    assert daemon.cli("audit", "verify", file).returncode == 1
    file.write_text(first + "{\n")
    assert f"trail.jsonl:{len(first.splitlines()) + 1}: not a record" in daemon.cli("audit", "verify", file).stderr


def test_retention_bounds_the_trail_and_keeps_what_is_unsettled(own_daemon, new_box):
    daemon, tripped = own_daemon(retention="1s").start(), new_box()
    daemon.attach("done", new_box())
    daemon.client.command("done", "close", "a test")
    daemon.attach("running", new_box())
    daemon.attach("tripped", tripped, **HAIR_TRIGGER)
    daemon.trip("tripped", tripped)
    tripped.close()

    eventually(lambda: len(daemon.client.events()) == 1, 10)

    with pytest.raises(NotFound):
        daemon.client.status("done")
    assert [daemon.client.status(name)["state"] for name in ("running", "tripped")] == ["open", "tripped"]
    assert daemon.cli("audit", "verify").returncode == 0
