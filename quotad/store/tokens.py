"""Tokens that can be revoked only by presenting them. Each is encrypted in a file of its own, apart from the
database, whose journal and backups would keep copies."""

import hashlib
import secrets
from collections.abc import Callable, Collection
from pathlib import Path

from quotad.core import ciphers
from quotad.store.keys import random_key, write_durably

_NONCE = 12


class Tokens:
    """Every call waits for the disk, so make them on a worker, and on one only."""

    def __init__(self, state_dir: Path, given_key: Callable[[], str] | None) -> None:
        self._folder = state_dir / "tokens"
        self._key_file = state_dir / "token.key"
        self._given_key = given_key

    def _key(self) -> bytes:
        if self._given_key:
            return hashlib.sha256(self._given_key().encode()).digest()
        return random_key(self._key_file)

    def keep(self, name: str, token: str) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        nonce = secrets.token_bytes(_NONCE)
        write_durably(self._folder / name, nonce + ciphers.encrypt(self._key(), nonce, token.encode(), name.encode()))

    def read(self, name: str) -> str | None:
        """None if it is gone, or was encrypted under another key."""
        try:
            sealed = (self._folder / name).read_bytes()
            return ciphers.decrypt(self._key(), sealed[:_NONCE], sealed[_NONCE:], name.encode()).decode()
        except FileNotFoundError, ValueError:
            return None

    def erase(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def erase_all_but(self, names: Collection[str]) -> None:
        for path in self._folder.glob("*"):
            if path.name not in names:
                path.unlink()
