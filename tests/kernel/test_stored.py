"""What each release stored opens whole. Add a folder to tests/stored for each new format, and change none."""

import json
import shutil
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from quotad.store.database import Store
from quotad.store.proposals import ProposalBook
from quotad.store.shared import SharedDatabase
from quotad.store.tokens import Tokens
from tests.lab.formats import STORED, TOKEN, pin_layout

RELEASES = pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.name)


def restore(stored, state_dir):
    shutil.copytree(stored, state_dir, dirs_exist_ok=True)
    for dump in stored.glob("*.sql"):
        with closing(sqlite3.connect(state_dir / f"{dump.stem}.db")) as database:
            database.executescript(dump.read_text())


def has_all_of(now, then):
    if isinstance(then, dict):
        return all(key in now and has_all_of(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(has_all_of, now, then, strict=True))
    return now == then


def rows(path, table):
    with closing(sqlite3.connect(path)) as database:
        return [json.loads(data) for (data,) in database.execute(f"SELECT data FROM {table} ORDER BY rowid")]


@RELEASES
def test_every_record_opens_with_all_its_fields(stored, tmp_path):
    restore(stored, tmp_path)
    then = {name: rows(tmp_path / "quotad.db", name) for name in ("sessions", "sandboxes", "credentials", "incidents")}
    then["proposals"] = rows(tmp_path / "ledger.db", "quotad_proposals")

    store = Store(tmp_path)
    now = {
        "sessions": [store.session("job")],
        "sandboxes": store.held_sandboxes(),
        "credentials": store.credentials("job"),
        "incidents": store.incidents(),
        "proposals": ProposalBook(SharedDatabase(tmp_path / "ledger.db")).latest(10),
    }

    for name, records in now.items():
        opened = {each.id: json.loads(each.model_dump_json()) for each in records}
        assert then[name]
        assert has_all_of(opened, {each["id"]: each for each in then[name]}), name
    assert Tokens(tmp_path, None).read("sample") == TOKEN


@RELEASES
def test_a_daemon_carries_on_from_it(stored, own_daemon):
    daemon = own_daemon(retention="3650d")
    restore(stored, daemon.state_dir)

    status = daemon.start().client.status("job")

    assert (status["state"], status["trip"]["rule"]) == ("tripped", "manual")
    assert daemon.events("job", "denied")[0]["destination"] == "10.20.0.5:22"
    assert daemon.cli("audit", "verify").returncode == 0
    # One call is in the database, and one only in the journal.
    assert Decimal(str(status["used"]["api_usd"])) == Decimal("0.2")


@RELEASES
def test_a_pin_layout_never_changes_under_its_name(stored, daemon):
    then, now = json.loads((stored / "pins.json").read_text()), pin_layout(daemon)
    assert now == then, "running sandboxes' counters would be misread; a new layout needs a migration, and its test"
