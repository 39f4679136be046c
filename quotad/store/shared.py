"""The database that a fleet shares: PostgreSQL, or for one node a SQLite file of its own.

Only what differs between the two is here. Every call waits, so make them on one worker.
"""

import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import psycopg  # An extra, which `Postgres()` loads.

from quotad.errors import Refused
from quotad.outbound.retrying import Unavailable

_SECONDS = 3
_CAUSES = ("Connection refused", "authentication failed", "does not exist", "timeout", "permission denied", "SSL")

MIGRATIONS = (
    """
    CREATE TABLE quotad_holdings (
        purse TEXT NOT NULL, node TEXT NOT NULL, period TEXT NOT NULL, spent TEXT NOT NULL, reserved TEXT NOT NULL,
        ceiling TEXT NOT NULL, short INTEGER NOT NULL, at DOUBLE PRECISION NOT NULL, PRIMARY KEY (purse, node)
    );
    CREATE INDEX quotad_holdings_by_period ON quotad_holdings (period);
    CREATE TABLE quotad_sessions (
        id TEXT PRIMARY KEY, serial INTEGER NOT NULL, state TEXT NOT NULL, at DOUBLE PRECISION NOT NULL,
        data TEXT NOT NULL
    );
    CREATE INDEX quotad_sessions_by_state ON quotad_sessions (state, at);
    CREATE TABLE quotad_totals (
        session TEXT NOT NULL, node TEXT NOT NULL, at DOUBLE PRECISION NOT NULL, used TEXT NOT NULL,
        PRIMARY KEY (session, node)
    );
    CREATE TABLE quotad_proposals (
        id TEXT PRIMARY KEY, session TEXT NOT NULL, subject TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL,
        state TEXT NOT NULL, data TEXT NOT NULL
    );
    CREATE INDEX quotad_proposals_by_session ON quotad_proposals (session, created_at);
    CREATE INDEX quotad_proposals_by_state ON quotad_proposals (state, created_at);
    CREATE INDEX quotad_proposals_by_time ON quotad_proposals (created_at)
    """,
)


def slots(values: Sequence[object]) -> str:
    return f"({', '.join('?' * len(values)) or 'NULL'})"


class Transaction:
    def __init__(self, cursor: Any, placeholder: str, now: float) -> None:
        self.now = now
        """By the database's clock, which all nodes share."""
        self._cursor = cursor
        self._placeholder = placeholder

    def run(self, statement: str, *values: object) -> list[Any]:
        self._cursor.execute(statement.replace("?", self._placeholder), values)
        return list(self._cursor.fetchall()) if self._cursor.description else []

    def put(self, table: str, key: str, columns: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            updates = ", ".join(f"{column} = excluded.{column}" for column in columns.split(", "))
            statement = f"INSERT INTO {table} ({key}, {columns}) VALUES {slots(rows[0])} "
            statement += f"ON CONFLICT ({key}) DO UPDATE SET {updates}"
            self._cursor.executemany(statement.replace("?", self._placeholder), rows)


class SharedDatabase:
    is_fleet = False
    _placeholder = "?"
    _errors: tuple[type[Exception], ...] = (sqlite3.Error, Unavailable)

    def __init__(self, path: Path) -> None:
        self.failure: str | None = None
        self._path = path
        self._connection: Any = None

    def _connect(self) -> Any:
        connection = sqlite3.connect(self._path, timeout=_SECONDS, isolation_level=None, check_same_thread=False)
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        return connection

    def _begin(self, cursor: Any, locks: Iterable[str]) -> float:
        cursor.execute("BEGIN IMMEDIATE")
        return time.time()

    def _explain(self, error: Exception) -> str:
        return f"cannot use {self._path}: {error}"

    @contextmanager
    def _within(self, locks: Iterable[str]) -> Iterator[Transaction]:
        cursor = self._connection.cursor()
        try:
            yield Transaction(cursor, self._placeholder, self._begin(cursor, locks))
        except BaseException:
            self._connection.rollback()
            raise
        self._connection.commit()

    def _migrate(self) -> None:
        with self._within(["format"]) as transaction:
            transaction.run("CREATE TABLE IF NOT EXISTS quotad_format (version INTEGER NOT NULL)")
            ((version,),) = transaction.run("SELECT coalesce(max(version), 0) FROM quotad_format")
            if version > len(MIGRATIONS):
                raise Unavailable(f"the shared database has format {version}, from a newer quotad; upgrade this node")
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                for statement in script.split(";"):
                    transaction.run(statement)
                transaction.run("INSERT INTO quotad_format VALUES (?)", number)

    @contextmanager
    def transaction(self, locks: Iterable[str] = (), *, durable: bool = False) -> Iterator[Transaction]:
        """No other node is in a transaction with any of the same locks. A durable one outlasts a power cut."""
        try:
            if self._connection is None:
                self._connection = self._connect()
                self._migrate()
            with self._within(locks) as transaction:
                yield transaction
            if durable and not self.is_fleet:
                self._connection.execute("PRAGMA wal_checkpoint(FULL)")
        except self._errors as error:
            if self._connection is not None:
                self._connection.close()
            self._connection, self.failure = (
                None,
                str(error) if isinstance(error, Unavailable) else self._explain(error),
            )
            raise Unavailable(self.failure) from None
        self.failure = None


class Postgres(SharedDatabase):
    is_fleet = True
    _placeholder = "%s"

    def __init__(self, url: Callable[[], str]) -> None:
        super().__init__(Path())
        try:
            self._url, self._errors = url, (psycopg.Error, Unavailable)
        except ImportError:
            raise Refused("database_url needs the postgres extra: pip install '.[postgres]'") from None

    def _connect(self) -> Any:
        # Nothing is prepared or set for the connection, so that it works through PgBouncer.
        patience = {"connect_timeout": _SECONDS, "tcp_user_timeout": _SECONDS * 1000, "keepalives_idle": _SECONDS}
        return psycopg.connect(self._url(), prepare_threshold=None, keepalives_interval=1, **patience)  # type: ignore[arg-type]

    def _begin(self, cursor: Any, locks: Iterable[str]) -> float:
        """A node that dies in a transaction loses its locks after a few seconds. They are taken in one order."""
        cursor.execute(
            "SELECT set_config('statement_timeout', %(ms)s, true), "
            "set_config('idle_in_transaction_session_timeout', %(ms)s, true), "
            "set_config('lock_timeout', %(ms)s, true), "
            "(SELECT count(pg_advisory_xact_lock(1903521652, each)) FROM unnest(%(locks)s::int[]) AS each), "
            "extract(epoch FROM clock_timestamp())",
            {"ms": str(_SECONDS * 1000), "locks": sorted({zlib.crc32(lock.encode()) % 1024 for lock in locks})},
        )
        return float(cursor.fetchone()[-1])

    def _explain(self, error: Exception) -> str:
        """Its own message can quote the URL."""
        state = getattr(error, "sqlstate", None)
        cause = next((sign for sign in _CAUSES if sign in str(error)), state and f"SQLSTATE {state}")
        return f"PostgreSQL cannot be used ({cause or type(error).__name__}); check it, and database_url"
