"""The enforcer's connection to SQLite.

Changes gather in memory and go out together in `commit`. If the disk is full they stay in memory and go out
later, so the store never stands in the way of containment. Commits do not wait for the disk: `checkpoint`
does, on another thread.
"""

import sqlite3
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from quotad.core.session import Session
from quotad.errors import Refused
from quotad.store.sandbox_record import SandboxRecord
from quotad.store.schema import migrate

_MAX_WAITING_STATEMENTS = 100_000
_EXITED_SANDBOXES_SHOWN = 20


class Store:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "quotad.db"
        try:
            self.connection = sqlite3.connect(self.path, timeout=0.05)
            self.connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0;"
                "PRAGMA journal_size_limit = 16777216; PRAGMA secure_delete = ON"
            )
            migrate(self.connection, str(self.path))
        except sqlite3.Error as error:
            raise Refused(f"cannot open {self.path}: {error}; free some space, or restore it from a backup") from None
        self._sessions: dict[str, Session] = {}
        self._sandboxes: dict[str, SandboxRecord] = {}
        self._held_by_session: dict[str, dict[str, SandboxRecord]] = {}
        self._statements: deque[tuple[str, Sequence[Any]]] = deque(maxlen=_MAX_WAITING_STATEMENTS)
        self.failure: str | None = None

    def save_session(self, session: Session) -> None:
        """Its sandboxes are saved with it: totals that were ahead of their readings would be charged twice."""
        self._sessions[session.id] = session
        self._sandboxes |= self._held_by_session.get(session.id, {})

    def save_sandbox(self, session: Session, record: SandboxRecord) -> None:
        held = self._held_by_session.setdefault(session.id, {})
        held[record.id] = record
        self.save_session(session)
        if record.released_at is not None:
            del held[record.id]
        if not held:
            del self._held_by_session[session.id]

    def execute_later(self, statement: str, *parameters: Any) -> None:
        self._statements.append((statement, parameters))

    def set_meta(self, key: str, value: bytes) -> None:
        self.execute_later("REPLACE INTO meta VALUES (?, ?)", key, value)

    def commit(self) -> bool:
        now = time.time()
        try:
            with self.connection as transaction:
                transaction.executemany(
                    "REPLACE INTO sessions VALUES (?, ?, ?, ?)",
                    [(each.id, each.posture.state, now, each.model_dump_json()) for each in self._sessions.values()],
                )
                transaction.executemany(
                    "INSERT INTO sandboxes VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET held = ?3, data = ?4",
                    [
                        (each.id, each.session, each.released_at is None, each.model_dump_json())
                        for each in self._sandboxes.values()
                    ],
                )
                for statement, parameters in self._statements:
                    transaction.execute(statement, parameters)
        except sqlite3.OperationalError as error:
            self.failure = f"cannot write {self.path}: {error}"
            return False
        for waiting in (self._sessions, self._sandboxes, self._statements):
            waiting.clear()
        self.failure = None
        return True

    def commit_or_refuse(self) -> None:
        if not self.commit():
            raise Refused(f"{self.failure}; free some space there and try again")

    def connect_again(self) -> "closing[sqlite3.Connection]":
        """A connection for another thread."""
        return closing(sqlite3.connect(self.path))

    def checkpoint(self) -> None:
        with self.connect_again() as connection:
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def meta(self, key: str) -> bytes | None:
        row = self.connection.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def session(self, session_id: str) -> Session | None:
        if session_id in self._sessions:
            return self._sessions[session_id]
        row = self.connection.execute("SELECT data FROM sessions WHERE id = ?", (session_id,)).fetchone()
        return Session.model_validate_json(row[0]) if row else None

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
