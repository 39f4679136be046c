"""The enforcer's connection to SQLite.

Changes gather in memory and go out together in `commit`. If the disk is full they stay in memory and go out
later, so the store never stands in the way of containment. Commits do not wait for the disk: `checkpoint`
does, on another thread. A session's stop does not wait for room: it is written in space that was set aside.
"""

import asyncio
import json
import sqlite3
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from quotad.core import chain
from quotad.core.credentials import Credential
from quotad.core.incidents import Incident
from quotad.core.purses import Key
from quotad.core.session import Session
from quotad.errors import Refused
from quotad.store import corruption
from quotad.store.reserve import Reserve
from quotad.store.sandbox_record import SandboxRecord
from quotad.store.schema import migrate

_MAX_WAITING_STATEMENTS = 100_000
_EXITED_SANDBOXES_SHOWN = 20


class Store:
    def __init__(self, state_dir: Path, with_reserve: bool = False) -> None:
        self.path = state_dir / "quotad.db"
        try:
            self.connection = sqlite3.connect(self.path, timeout=0.05)
            self.connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0;"
                "PRAGMA journal_size_limit = 16777216; PRAGMA secure_delete = ON; PRAGMA cache_size = -500"
            )
            migrate(self.connection, str(self.path))
            corruption.check(self.connection, self.path)
            last = self.connection.execute("SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1").fetchone()
        except sqlite3.Error as error:
            kind = corruption.Corrupt if corruption.is_corruption(error) else Refused
            raise kind(f"cannot open {self.path}: {error}; free some space, or restore it from a backup") from None
        self.head: tuple[int, str] = last or (0, chain.START)
        """The number and hash of the last event written."""
        # One object for each session, so that a stale copy is never saved over a newer one.
        self._in_use: WeakValueDictionary[str, Session] = WeakValueDictionary()
        self._events: deque[dict[str, Any]] = deque(maxlen=_MAX_WAITING_STATEMENTS)
        self._credentials: dict[str, Credential] = {}
        self._purses: dict[Key, tuple[str, bool, float]] = {}
        self._incidents: dict[str, Incident] = {}
        self._sessions: dict[str, Session] = {}
        self._sandboxes: dict[str, SandboxRecord] = {}
        self._held_by_session: dict[str, dict[str, SandboxRecord]] = {}
        self._statements: deque[tuple[str, Sequence[Any]]] = deque(maxlen=_MAX_WAITING_STATEMENTS)
        self._meta: dict[str, bytes] = {}
        self._gap: dict[str, Any] | None = None
        """The event that will stand for those that were dropped."""
        self.lost_events = 0
        self._reserve = Reserve(state_dir) if with_reserve else None
        self.has_unstored_stop = False
        self._commit_is_due = False
        self._rest_until = 0.0
        self.failure: str | None = None

    def save_session(self, session: Session) -> None:
        """Its sandboxes are saved with it: totals that were ahead of their readings would be charged twice."""
        self._sessions[session.id] = self._in_use[session.id] = session
        self._sandboxes |= self._held_by_session.get(session.id, {})

    def save_sandbox(self, session: Session, record: SandboxRecord) -> None:
        """A sandbox that was another session's becomes this one's."""
        (held := self._held_by_session.pop(record.session, {})).pop(record.id, None)
        self._held_by_session |= {record.session: held} if held else {}
        record.session, self._sandboxes[record.id] = session.id, record
        if record.released_at is None:
            self._held_by_session.setdefault(session.id, {})[record.id] = record
        self.save_session(session)

    def save_credential(self, credential: Credential) -> None:
        self._credentials[credential.id] = credential

    def save_incident(self, incident: Incident) -> None:
        """It is kept for as long as it is open, or a receiver is owed a message about it."""
        self._incidents[incident.id] = incident

    def save_purse(self, key: Key, spent: Decimal, is_shared: bool) -> None:
        """It is shared once the ledger has all that it spent, and it holds no share."""
        self._purses[key] = (str(spent), is_shared, time.time())

    def add_event(self, event: dict[str, Any]) -> None:
        if len(self._events) == self._events.maxlen:
            dropped_at = self._events[0]["at"]
            gap = self._gap or {"kind": "events_lost", "session": None, "count": 0, "first_at": dropped_at}
            self._gap = gap | {"at": dropped_at, "count": gap["count"] + 1}
            self.lost_events += 1
        self._events.append(event)

    def note_stop(self) -> None:
        """A session was stopped, which a restart must not forget. The next commit may use the reserve."""
        # If an earlier stop is still waiting, the reserve has been tried, and trying at once would only delay trips.
        if not self.has_unstored_stop:
            self.has_unstored_stop, self._rest_until = True, 0.0

    def execute_later(self, statement: str, *parameters: Any) -> None:
        self._statements.append((statement, parameters))

    @property
    def is_backed_up(self) -> bool:
        """Whether only what matters should be added to the backlog."""
        return self.failure is not None and len(self._statements) > 1000

    def set_meta(self, key: str, value: bytes) -> None:
        self._meta[key] = value

    def save_last_seen(self, boot: str, monotonic: float) -> None:
        self.set_meta("last_seen", json.dumps({boot: monotonic}).encode())

    def last_seen(self) -> dict[str, float]:
        """By boot id, the monotonic time at which the last daemon saw its sandboxes."""
        return dict(json.loads(self.meta("last_seen") or "{}"))

    def commit_soon(self) -> None:
        """Once the caller has yielded, with whatever else it has changed by then."""
        if not self._commit_is_due:
            self._commit_is_due = True
            asyncio.get_running_loop().call_soon(self.commit)

    def commit(self, insist: bool = False) -> bool:
        """True if everything is written."""
        self._commit_is_due = False
        if time.monotonic() < self._rest_until and not insist:
            return False
        written = self._write()
        if self._reserve and self.has_unstored_stop and not written:
            self._reserve.release()
            written = self._write()
        self._refill_reserve()
        return written

    def _refill_reserve(self) -> bool:
        if self._reserve and not self._reserve.refill():
            self.failure = self.failure or f"cannot write {self.path}: the disk is full"
            return False
        return True

    def _write(self) -> bool:
        now, started = time.time(), time.monotonic()
        rows = (self._sessions, self._sandboxes, self._credentials, self._purses, self._incidents, self._meta)
        waiting = (*rows, self._events, self._statements)
        if not any(waiting):
            self.failure = None
            return True
        try:
            with self.connection as transaction:
                transaction.executemany(
                    "REPLACE INTO sessions VALUES (?, ?, ?, ?)",
                    [(each.id, each.posture.state, now, each.model_dump_json()) for each in self._sessions.values()],
                )
                transaction.executemany(
                    "INSERT INTO sandboxes VALUES (?1, ?2, ?3, ?4) "
                    "ON CONFLICT DO UPDATE SET session = ?2, held = ?3, data = ?4",
                    [
                        (each.id, each.session, each.released_at is None, each.model_dump_json())
                        for each in self._sandboxes.values()
                    ],
                )
                purses = [(json.dumps(key), *row) for key, row in self._purses.items()]
                transaction.executemany("REPLACE INTO purses VALUES (?, ?, ?, ?)", purses)
                transaction.executemany("REPLACE INTO meta VALUES (?, ?)", self._meta.items())
                self._write_outbox(transaction)
                head = self._write_events(transaction)
                for statement, parameters in self._statements:
                    transaction.execute(statement, parameters)
        except sqlite3.DatabaseError as error:
            self.failure = f"cannot write {self.path}: {error}"
            if corruption.is_corruption(error):
                with suppress(OSError):
                    corruption.suspicion(self.path).touch()
            # Each try writes the whole backlog, and must not keep the enforcer from its deadlines.
            self._rest_until = time.monotonic() + max((time.monotonic() - started) * 50, 0.25)
            return False
        for changes in waiting:
            changes.clear()
        self.head, self.failure, self._rest_until = head, None, 0.0
        self._gap, self.has_unstored_stop = None, False
        return True

    def _write_outbox(self, transaction: sqlite3.Connection) -> None:
        for each in self._credentials.values():
            transaction.execute(
                "INSERT INTO credentials VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET open = ?3, data = ?4",
                (each.id, each.session, not each.finished, each.model_dump_json()),
            )
        for incident in self._incidents.values():
            if incident.resolved_at is None or incident.told:
                transaction.execute("REPLACE INTO incidents VALUES (?, ?)", (incident.id, incident.model_dump_json()))
            else:
                transaction.execute("DELETE FROM incidents WHERE id = ?", (incident.id,))

    def _write_events(self, transaction: sqlite3.Connection) -> tuple[int, str]:
        seq, previous = self.head
        for event in [self._gap, *self._events] if self._gap else self._events:
            seq += 1
            own = chain.link(seq, previous, event)
            row = (seq, event["at"], event["session"], json.dumps(event), previous, own)
            transaction.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", row)
            previous = own
        return seq, previous

    def commit_or_refuse(self) -> None:
        """For what may be refused, which must not take the room that stops need."""
        if not (self._refill_reserve() and self.commit(insist=True)):
            raise Refused(f"{self.failure}; free some space there and try again")

    def connect_again(self) -> closing[sqlite3.Connection]:
        """A connection for another thread."""
        return closing(sqlite3.connect(self.path))

    def checkpoint(self) -> None:
        with self.connect_again() as connection:
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def meta(self, key: str) -> bytes | None:
        row = self.connection.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def session(self, session_id: str) -> Session | None:
        if (session := self._in_use.get(session_id)) is None:
            for (data,) in self.connection.execute("SELECT data FROM sessions WHERE id = ?", (session_id,)):
                session = self._in_use[session_id] = Session.model_validate_json(data)
        return session

    def tripped_session_ids(self, limit: int = -1) -> set[str]:
        query = "SELECT id FROM sessions WHERE state = 'tripped' ORDER BY saved_at DESC LIMIT ?"
        return {row[0] for row in self.connection.execute(query, (limit,))}

    def untold_session_ids(self) -> set[str]:
        """Those that have changed since the fleet's database was last told."""
        return {row[0] for row in self.connection.execute("SELECT session FROM untold")}

    def spent(self, key: Key) -> Decimal:
        query = "SELECT spent FROM purses WHERE key = ?"
        row = self._purses.get(key) or self.connection.execute(query, (json.dumps(key),)).fetchone()
        return Decimal(row[0] if row else 0)

    def unshared_purses(self) -> dict[Key, Decimal]:
        rows = self.connection.execute("SELECT key, spent FROM purses WHERE shared = 0")
        return {Key(*json.loads(key)): Decimal(spent) for key, spent in rows}

    def credentials(self, session_id: str) -> list[Credential]:
        rows = self.connection.execute("SELECT id, data FROM credentials WHERE session = ?", (session_id,))
        written = {key: Credential.model_validate_json(data) for key, data in rows}
        waiting = {key: each for key, each in self._credentials.items() if each.session == session_id}
        return sorted((written | waiting).values(), key=lambda credential: credential.registered_at)

    def unfinished_credentials(self) -> list[Credential]:
        rows = self.connection.execute("SELECT data FROM credentials WHERE open")
        return [Credential.model_validate_json(data) for (data,) in rows]

    def incidents(self) -> list[Incident]:
        found = [
            Incident.model_validate_json(data) for (data,) in self.connection.execute("SELECT data FROM incidents")
        ]
        return sorted(found, key=lambda incident: incident.opened_at)

    def held_sandboxes(self) -> list[SandboxRecord]:
        rows = self.connection.execute("SELECT data FROM sandboxes WHERE held")
        return [SandboxRecord.model_validate_json(data) for (data,) in rows]

    def released_sandboxes(self, session_id: str) -> list[SandboxRecord]:
        """The latest few, oldest first."""
        rows = self.connection.execute(
            "SELECT data FROM sandboxes WHERE session = ? AND NOT held ORDER BY rowid DESC LIMIT ?",
            (session_id, _EXITED_SANDBOXES_SHOWN),
        )
        return [SandboxRecord.model_validate_json(data) for (data,) in rows][::-1]
