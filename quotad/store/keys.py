"""The node's own keys, made on first use."""

import os
import secrets
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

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


def signing_key(state_dir: Path) -> Ed25519PrivateKey:
    """It never leaves the node, so whoever can write to the shared database cannot make a grant."""
    return Ed25519PrivateKey.from_private_bytes(random_key(state_dir / "grant.key"))
