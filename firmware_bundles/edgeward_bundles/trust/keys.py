"""Private keys in PEM files, and the ids of public ones."""

import hashlib
from pathlib import Path
from typing import TypeVar

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edgeward_protocol.errors import BadInput
from edgeward_system.durable import write_durably

Key = TypeVar("Key", Ed25519PrivateKey, EllipticCurvePrivateKey)


def key_id(public_key: bytes) -> str:
    return hashlib.sha256(public_key).hexdigest()


def public_bytes(key: Ed25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def private_pem(key: Ed25519PrivateKey | EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def create_signing_key(path: Path) -> Ed25519PrivateKey:
    key = Ed25519PrivateKey.generate()
    write_durably(path, private_pem(key), private=True)
    return key


def read_key(path: Path, kind: type[Key]) -> Key:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise BadInput(f"{path} is not a private key in PEM with no passphrase") from None
    if not isinstance(key, kind):
        raise BadInput(f"{path} holds another kind of key than the {kind.__name__} that is needed")
    return key


def read_signing_key(path: Path) -> Ed25519PrivateKey:
    return read_key(path, Ed25519PrivateKey)  # type: ignore[type-abstract]


def read_tls_key(path: Path) -> EllipticCurvePrivateKey:
    return read_key(path, EllipticCurvePrivateKey)  # type: ignore[type-abstract]
