import sqlite3

import pytest

from quotad.errors import Refused
from quotad.store import history
from quotad.store.database import Store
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
