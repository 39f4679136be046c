import shutil
import sqlite3
import time

import pytest

from quotad.core import chain
from quotad.core.proposals import Proposal
from quotad.errors import Refused
from quotad.store import history, retention
from quotad.store.database import Store
from quotad.store.proposals import ProposalBook
from quotad.store.shared import SharedDatabase
from tests.unit.test_breaker import new_session, override


def test_a_session_opens_whole_after_a_restart(tmp_path):
    session = new_session(limits={"memory": "1Gi"}, budgets={"cpu_time": "90s"})
    session.charge("cpu_time", 1.25)
    session.add_override(override("network.allow", "a.test"))
    store = Store(tmp_path)
    store.save_session(session)
    assert store.commit()

    loaded = Store(tmp_path).session("s")
    assert (loaded.model_dump(), loaded.effective) == (session.model_dump(), session.effective)


def test_a_newer_or_a_damaged_database_is_refused_and_left_alone(tmp_path):
    with sqlite3.connect(tmp_path / "quotad.db") as connection:
        connection.execute("PRAGMA user_version = 999")
    connection.close()
    with pytest.raises(Refused, match="newer quotad"):
        Store(tmp_path)

    (tmp_path / "other").mkdir()
    (tmp_path / "other/quotad.db").write_text("not a database" * 100)
    with pytest.raises(Refused, match="cannot open"):
        Store(tmp_path / "other")
    assert (tmp_path / "other/quotad.db").read_text() == "not a database" * 100


def test_a_scanners_denials_are_all_counted_in_bounded_space(tmp_path):
    store = Store(tmp_path)
    for port in range(1, 3001):
        history.add_denial(store, history.Denial("s", "b", "network.allow", "203.0.113.7", port, "tcp"), 2, port)
    store.commit()

    denials = history.denials(store.connection, "s", 10_000)
    assert (len(denials), sum(each["count"] for each in denials)) == (history.MAX_DESTINATIONS + 1, 6000)


def test_the_trail_is_capped_from_its_start_and_still_verifies(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MOST_EVENTS", 100)
    store = Store(tmp_path)
    for _ in range(1300):
        store.add_event({"at": time.time(), "kind": "warning", "session": None})
    while retention.prune(store, before=0):
        pass

    found = chain.verify(history.trail(store.connection, 0, 10_000))
    assert (found["first"], found["last"], retention.pruned_through(store)) == (1201, 1300, 1200)


def test_a_power_cut_cannot_bring_back_a_grant_that_was_spent(tmp_path):
    """What it would lose is the write-ahead log."""
    book = ProposalBook(SharedDatabase(tmp_path / "db"))
    facts = dict.fromkeys(["id", "session", "intent", "reason", "source", "ruling", "node"], "a")
    granted = Proposal(verdict="allow", state="granted", created_at=1, expires_at=1, **facts)
    book.add(granted, 1)
    book.move(granted.model_copy(update={"state": "executing"}), "granted")

    survivor = ProposalBook(SharedDatabase(shutil.copy(tmp_path / "db", tmp_path / "copy")))
    assert survivor.get("a").state == "executing"


def test_events_that_were_dropped_leave_a_record_in_the_chain(tmp_path):
    store = Store(tmp_path)
    for number in range(100_005):
        store.add_event({"at": number, "kind": "warning", "session": None})
    assert store.commit()

    trail = history.trail(store.connection, 0, 200_000)
    assert chain.verify(trail)["last"] == 100_001
    assert trail[0]["event"] == {"at": 4, "kind": "events_lost", "session": None, "count": 5, "first_at": 0}
    assert store.lost_events == 5
