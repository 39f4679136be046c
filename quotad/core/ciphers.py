"""Ed25519 and AES-GCM. Their library takes 6 MB, so a node loads it only once it grants or keeps a token."""

from typing import Any


def _private_key(secret: bytes) -> Any:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    return Ed25519PrivateKey.from_private_bytes(secret)


def public_key(secret: bytes) -> bytes:
    return bytes(_private_key(secret).public_key().public_bytes_raw())


def sign(secret: bytes, content: bytes) -> bytes:
    return bytes(_private_key(secret).sign(content))


def verify(key: bytes, signature: bytes, content: bytes) -> None:
    """Raises ValueError."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, content)
    except InvalidSignature:
        raise ValueError from None


def encrypt(key: bytes, nonce: bytes, content: bytes, label: bytes) -> bytes:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(key).encrypt(nonce, content, label)


def decrypt(key: bytes, nonce: bytes, sealed: bytes, label: bytes) -> bytes:
    """Raises ValueError."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    try:
        return AESGCM(key).decrypt(nonce, sealed, label)
    except InvalidTag:
        raise ValueError from None
