"""The keys that sign receipts."""

import base64
import logging
import re
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_pem_public_key

from foredraft.cluster.text_files import read_text
from foredraft.decoding.errors import ForedraftError, StartupError

logger = logging.getLogger(__name__)

PUBLIC_KEY_BYTES = 32
_PEM_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----.*?-----END \1-----", re.DOTALL)


class Signer:
    """The keys in a file, which is read again when it changes. The first signs, and all are published."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._current_stamp()
        try:
            self._keys = self._read()
        except ForedraftError as error:
            raise StartupError(str(error)) from None

    def keys(self) -> tuple[Ed25519PrivateKey, list[bytes]]:
        """The key that signs now, and every public key. A file that has gone bad changes nothing."""
        if (stamp := self._current_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self._keys = self._read()
            except ForedraftError as error:
                logger.warning("%s; the keys from before stay in force", error)
        return self._keys

    def _read(self) -> tuple[Ed25519PrivateKey, list[bytes]]:
        first, *retired = keys_in(read_text(self._path), str(self._path))
        if not isinstance(first, Ed25519PrivateKey):
            raise ForedraftError(f"the first key in {self._path} is to sign, but it is a public one")
        return first, [public_bytes(key) for key in (first, *retired)]

    def _current_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size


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
