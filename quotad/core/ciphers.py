"""Ed25519 and AES-GCM, on plain bytes."""

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM


def public_key(secret: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def sign(secret: bytes, content: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(secret).sign(content)


def verify(key: bytes, signature: bytes, content: bytes) -> None:
    """Raises ValueError."""
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, content)
    except InvalidSignature:
        raise ValueError from None


def encrypt(key: bytes, nonce: bytes, content: bytes, label: bytes) -> bytes:
    return AESGCM(key).encrypt(nonce, content, label)


def decrypt(key: bytes, nonce: bytes, sealed: bytes, label: bytes) -> bytes:
    """Raises ValueError."""
    try:
        return AESGCM(key).decrypt(nonce, sealed, label)
    except InvalidTag:
        raise ValueError from None
