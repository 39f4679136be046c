"""The node's own keys, made on first use."""

import os
import secrets
from pathlib import Path

from quotad.syscalls import opened


def write_durably(path: Path, content: bytes) -> None:
    staged = path.with_suffix(".new")
    with os.fdopen(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    staged.rename(path)
    with opened(path.parent) as folder:
        os.fsync(folder)


def random_key(path: Path) -> bytes:
    if not path.exists():
        write_durably(path, secrets.token_bytes(32))
    return path.read_bytes()


def grant_key(state_dir: Path) -> bytes:
    """It never leaves the node, so whoever can write to the shared database cannot make a grant."""
    return random_key(state_dir / "grant.key")
