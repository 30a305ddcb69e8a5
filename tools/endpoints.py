"""What `audit`, `batch` and `bench` need to call an OpenAI-compatible server."""

import contextlib
import json
import os
import re
from urllib.parse import urlsplit

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.usage import UsageError


def base_url(address: str, name: str = "--url", key_option: str = "--api-key-env") -> str:
    """The part of `address` that comes before /completions. Refusals name it `name`, and point to `key_option`."""
    with contextlib.suppress(ValueError):
        url = urlsplit(address)
        if url.username or url.password or url.query:
            raise UsageError(f"{name} is saved, so it holds no key, password or query; see {key_option}")
        if url.scheme in ("http", "https") and (url.hostname or "").encode("idna") and url.port != 0:
            path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/")) or "/v1"
            return f"{url.scheme}://{url.netloc}{path}"
    raise UsageError(f"{name} must be an http(s) URL, such as http://127.0.0.1:8000/v1, not {address!r}")


def read_key(variable: str | None, key_option: str) -> str | None:
    """The key in that variable. There is no default one, so that no server is sent a key meant for another."""
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ForedraftError(f"the variable that {key_option} names must hold a key in printable ASCII")
    return key


def authorization(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def complaint(body: bytes, key: str | None) -> str:
    """One line from the body of a failure. Some servers quote the key there, and failures are printed and saved."""
    text = body.decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text):  # Which also undoes JSON's several ways to spell a character of the key.
            case {"error": {"message": str(message)} | str(message)} if message:
                text = message
            case other:
                text = json.dumps(other, ensure_ascii=False)
    for spelling in (json.dumps(key)[1:-1], key) if key else ():
        text = text.replace(spelling, "[key]")
    return " ".join(text.split())[:300]
