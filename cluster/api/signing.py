"""The keys that sign receipts."""

import base64
import re
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_pem_public_key

from foredraft.cluster.api.watched_file import WatchedFile
from foredraft.decoding.errors import ForedraftError

PUBLIC_KEY_BYTES = 32
_PEM_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----.*?-----END \1-----", re.DOTALL)


class SigningKeys(NamedTuple):
    private: Ed25519PrivateKey  # That signs now.
    public: list[bytes]  # Its own, and then those that did sign.


Signer = WatchedFile[SigningKeys]


def read_signing_keys(pem: str, name: str) -> SigningKeys:
    first, *retired = keys_in(pem, name)
    if not isinstance(first, Ed25519PrivateKey):
        raise ForedraftError(f"the first key in {name} is to sign, but it is a public one")
    return SigningKeys(first, [public_bytes(key) for key in (first, *retired)])


def keys_in(pem: str, name: str) -> list[Ed25519PrivateKey | Ed25519PublicKey]:
    """The keys of a PEM file, which has at least one."""
    keys: list[Ed25519PrivateKey | Ed25519PublicKey] = []
    for number, block in enumerate(_PEM_BLOCK.finditer(pem), start=1):
        try:
            text = block[0].encode()
            key = load_pem_private_key(text, password=None) if "PRIVATE" in block[1] else load_pem_public_key(text)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise ForedraftError(f"key {number} in {name} is damaged, or needs a password") from None
        if not isinstance(key, Ed25519PrivateKey | Ed25519PublicKey):
            raise ForedraftError(f"key {number} in {name} is not an Ed25519 key")
        keys.append(key)
    if not keys:
        raise ForedraftError(f"{name} holds no PEM key; `openssl genpkey -algorithm ed25519` makes one")
    return keys


def public_bytes(key: Ed25519PrivateKey | Ed25519PublicKey) -> bytes:
    return (key.public_key() if isinstance(key, Ed25519PrivateKey) else key).public_bytes_raw()


def spell(public_key: bytes) -> str:
    """A public key as receipts and the server spell it."""
    return base64.b64encode(public_key).decode()


def is_valid(signature: bytes, message: bytes, public_key: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True
