"""The database's tables. `PRAGMA user_version` is the number of migrations applied."""

import sqlite3

from quotad.errors import Refused

MIGRATIONS = (
    """
    CREATE TABLE meta (key TEXT PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE sessions (id TEXT PRIMARY KEY, state TEXT NOT NULL, saved_at REAL NOT NULL, data TEXT NOT NULL);
    CREATE INDEX sessions_by_state ON sessions (state, saved_at);
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, session TEXT NOT NULL, held INTEGER NOT NULL, data TEXT NOT NULL);
    CREATE INDEX sandboxes_by_session ON sandboxes (session);
    CREATE INDEX sandboxes_held ON sandboxes (held) WHERE held;
    CREATE TABLE credentials (id TEXT PRIMARY KEY, session TEXT, open INTEGER NOT NULL, data TEXT NOT NULL);
    CREATE INDEX credentials_by_session ON credentials (session);
    CREATE INDEX credentials_open ON credentials (open) WHERE open;
    CREATE TABLE purses (key TEXT PRIMARY KEY, spent TEXT NOT NULL, shared INTEGER NOT NULL, saved_at REAL NOT NULL);
    CREATE INDEX purses_by_state ON purses (shared, saved_at);
    CREATE TABLE untold (session TEXT PRIMARY KEY);
    CREATE TABLE incidents (id TEXT PRIMARY KEY, data TEXT NOT NULL);
    CREATE TABLE events (
        seq INTEGER PRIMARY KEY, at REAL NOT NULL, session TEXT, data TEXT NOT NULL,
        previous TEXT NOT NULL, hash TEXT NOT NULL
    );
    CREATE INDEX events_by_session ON events (session);
    CREATE TABLE denials (
        session TEXT NOT NULL, sandbox TEXT NOT NULL, rule TEXT NOT NULL,
        host TEXT NOT NULL, port INTEGER NOT NULL, protocol TEXT NOT NULL, observed INTEGER NOT NULL,
        count INTEGER NOT NULL, first_at REAL NOT NULL, last_at REAL NOT NULL,
        PRIMARY KEY (session, sandbox, rule, host, port, protocol, observed)
    ) WITHOUT ROWID;
    CREATE INDEX denials_by_time ON denials (last_at);
    """,
)


def migrate(connection: sqlite3.Connection, name: str) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise Refused(f"{name} has format {version}, from a newer quotad; upgrade quotad, or use another state folder")
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
