"""The audit trail and the tally of denials."""

import json
import sqlite3
from dataclasses import astuple, dataclass
from itertools import islice
from typing import Any

from quotad.core.session import Session
from quotad.store.database import Store

# A scanner names endless destinations. Past this many, a session's denials are counted under one row.
MAX_DESTINATIONS = 1000
OTHER_DESTINATIONS = "(others)"


@dataclass(frozen=True)
class Denial:
    session: str
    sandbox: str
    rule: str
    host: str
    port: int = 0
    protocol: str = ""
    observed: bool = False


def add_denial(store: Store, denial: Denial, count: int, now: float) -> None:
    if store.is_backed_up:
        return
    store.execute_later(
        """
        INSERT INTO denials
        SELECT ?1, ?2, ?3, iif(listed, ?4, ?11), iif(listed, ?5, 0), iif(listed, ?6, ''), ?7, ?8, ?9, ?9
        FROM (SELECT EXISTS (
            SELECT 1 FROM denials WHERE (session, sandbox, rule, host, port, protocol) = (?1, ?2, ?3, ?4, ?5, ?6)
        ) OR (SELECT count(*) FROM denials WHERE session = ?1) < ?10 AS listed)
        WHERE true ON CONFLICT DO UPDATE SET count = count + ?8, last_at = ?9
        """,
        *astuple(denial),
        count,
        now,
        MAX_DESTINATIONS,
        OTHER_DESTINATIONS,
    )


def destination_text(host: str, port: int, protocol: str) -> str:
    text = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}") if port else host
    return f"{text} ({protocol})" if protocol not in {"tcp", ""} else text


def _latest(connection: sqlite3.Connection, query: str, order: str, session: str | None, limit: int) -> list[Any]:
    where = "WHERE session = :session" if session else ""
    parameters = {"session": session, "limit": limit}
    return connection.execute(f"{query} {where} ORDER BY {order} DESC LIMIT :limit", parameters).fetchall()[::-1]


def denials(connection: sqlite3.Connection, session: str | None, limit: int) -> list[dict[str, Any]]:
    keys = ("session", "sandbox", "rule", "host", "port", "protocol", "observed", "count", "first_at", "at")
    found = []
    for row in _latest(connection, "SELECT * FROM denials", "last_at", session, limit):
        denial = dict(zip(keys, row, strict=True))
        kind = "would_deny" if denial.pop("observed") else "denied"
        found.append({"kind": kind, "destination": destination_text(*row[3:6]), **denial})
    return found


def events(connection: sqlite3.Connection, session: str | None, limit: int) -> list[dict[str, Any]]:
    """The latest events and the latest denials, oldest first. However many denials, they crowd out no event."""
    rows = _latest(connection, "SELECT seq, data FROM events", "seq", session, limit)
    recorded = [{"seq": seq, **json.loads(data)} for seq, data in rows]
    return sorted([*recorded, *denials(connection, session, limit)], key=lambda event: event["at"])


def trail(connection: sqlite3.Connection, after: int, limit: int) -> list[dict[str, Any]]:
    """Events with their links in the chain, oldest first."""
    query = "SELECT seq, previous, hash, data FROM events WHERE seq > ? ORDER BY seq LIMIT ?"
    return [
        {"seq": seq, "previous": previous, "hash": own, "event": json.loads(data)}
        for seq, previous, own, data in connection.execute(query, (after, limit))
    ]


def count_idle_sessions(connection: sqlite3.Connection, states: list[str], live: frozenset[str]) -> int:
    query = """
        SELECT count(*) FROM sessions
        WHERE state IN (SELECT value FROM json_each(?)) AND id NOT IN (SELECT value FROM json_each(?))
        AND id NOT IN (SELECT id FROM sessions WHERE id GLOB 'drill-*' AND json_extract(data, '$.is_canary'))
    """
    return int(connection.execute(query, (json.dumps(states), json.dumps(list(live)))).fetchone()[0])


def idle_sessions(connection: sqlite3.Connection, states: list[str], limit: int, live: frozenset[str]) -> list[Session]:
    """For each state, the latest sessions that are not among the live ones."""
    query = "SELECT id, data FROM sessions WHERE state = ? ORDER BY saved_at DESC"
    found = []
    for state in states:
        idle = (data for session_id, data in connection.execute(query, (state,)) if session_id not in live)
        found += [Session.model_validate_json(data) for data in islice(idle, limit)]
    return [session for session in found if not session.is_canary]
