"""Tokens that can be revoked only by presenting them. Each is encrypted in a file of its own, apart from the
database, whose journal and backups would keep copies."""

import hashlib
import os
import secrets
from collections.abc import Callable, Collection
from pathlib import Path

_NONCE = 12


def _write_durably(path: Path, content: bytes) -> None:
    staged = path.with_suffix(".new")
    with os.fdopen(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    staged.rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Tokens:
    """Every call waits for the disk, so make them on a worker, and on one only."""

    def __init__(self, state_dir: Path, given_key: Callable[[], str] | None) -> None:
        self._folder = state_dir / "tokens"
        self._key_file = state_dir / "token.key"
        self._given_key = given_key

    def _key(self) -> bytes:
        if self._given_key:
            return hashlib.sha256(self._given_key().encode()).digest()
        if not self._key_file.exists():
            _write_durably(self._key_file, secrets.token_bytes(32))
        return self._key_file.read_bytes()

    def keep(self, name: str, token: str) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._folder.mkdir(mode=0o700, exist_ok=True)
        nonce = secrets.token_bytes(_NONCE)
        _write_durably(self._folder / name, nonce + AESGCM(self._key()).encrypt(nonce, token.encode(), name.encode()))

    def read(self, name: str) -> str | None:
        """None if it is gone, or was encrypted under another key."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        try:
            sealed = (self._folder / name).read_bytes()
            return AESGCM(self._key()).decrypt(sealed[:_NONCE], sealed[_NONCE:], name.encode()).decode()
        except (FileNotFoundError, InvalidTag, ValueError):
            return None

    def erase(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def erase_all_but(self, names: Collection[str]) -> None:
        for path in self._folder.glob("*"):
            if path.name not in names:
                path.unlink()
