"""The optional API key that both fronts check."""

import hashlib
import hmac
import os

from foredraft.decoding.errors import StartupError

API_KEY_VARIABLE = "FOREDRAFT_API_KEY"


class ApiKey:
    """The key that calls must bring, if there is one.

    Only its digest is kept, so neither a log nor a pickle can give the key away, nor a comparison its length.
    """

    def __init__(self, key: str | None) -> None:
        self._digest = None if key is None else digest(key)

    @classmethod
    def from_environment(cls) -> "ApiKey":
        key = os.environ.get(API_KEY_VARIABLE)
        if key is None:
            return cls(None)
        key = key.strip()  # A secret read from a file often ends in a newline, which no header can carry.
        if not key:
            raise StartupError(f"{API_KEY_VARIABLE} is empty: give it a key, or unset it to serve without one")
        if not (key.isascii() and key.isprintable()):
            raise StartupError(f"{API_KEY_VARIABLE} must be printable ASCII, or no client could send it")
        return cls(key)

    @property
    def required(self) -> bool:
        return self._digest is not None

    def admits(self, authorization_header: str | None, api_key_header: str | None = None) -> bool:
        """Whether a call with these headers may go on."""
        if self._digest is None:
            return True
        return any(
            hmac.compare_digest(digest(key), self._digest) for key in offered_keys(authorization_header, api_key_header)
        )


def offered_keys(authorization_header: str | None, api_key_header: str | None) -> list[str]:
    """The keys in a call's headers. Anthropic's clients send `x-api-key`, and some send both."""
    scheme, _, token = (authorization_header or "").partition(" ")
    return [key.strip() for key in (token if scheme.lower() == "bearer" else None, api_key_header) if key is not None]


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
