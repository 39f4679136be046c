"""A corrupt database is kept aside, and never written to or deleted."""

import sqlite3
import time
from pathlib import Path

from quotad.errors import Refused

# The trail can be too long to check at each start. Damage there is found by the write that meets it.
_ALWAYS_CHECKED = ("meta", "sessions", "sandboxes", "credentials", "purses", "incidents")


class Corrupt(Refused):
    pass


def is_corruption(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}


def suspicion(database: Path) -> Path:
    """While this file exists, the next start checks everything."""
    return database.with_suffix(".suspect")


def check(connection: sqlite3.Connection, database: Path) -> None:
    for scope in ("",) if suspicion(database).exists() else (f"({table})" for table in _ALWAYS_CHECKED):
        if (found := connection.execute(f"PRAGMA quick_check{scope}").fetchone()[0]) != "ok":
            raise Corrupt(f"cannot open {database}: it is corrupt ({found.splitlines()[-1]})")
    suspicion(database).unlink(missing_ok=True)


def keep_aside(state_dir: Path) -> None:
    """With the tokens, which no row would otherwise claim."""
    folder = state_dir / time.strftime("corrupt-%Y%m%dT%H%M%SZ", time.gmtime())
    folder.mkdir(mode=0o700, exist_ok=True)
    for path in (*state_dir.glob("tokens"), *state_dir.glob("quotad.db-*"), state_dir / "quotad.db"):
        path.rename(folder / path.name)


def fault(state_dir: Path) -> str | None:
    """Nobody knows which sessions had tripped, or what they had used, until a person has decided."""
    if (folder := min(state_dir.glob("corrupt-*"), default=None)) is None:
        return None
    return (
        f"the database was corrupt and is kept in {folder}, so its sandboxes are frozen and new ones are refused; "
        "restore it, or move that folder away to start afresh, and restart"
    )
