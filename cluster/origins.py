"""The origins that may call the HTTP API, spelled as a browser sends them."""

import re

from foredraft.cluster.setting_errors import SettingError

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?(/.*)?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def read_origins(given: object) -> tuple[str, ...]:
    """The origins in a text or a list of texts, each with any number of them between commas."""
    if given is None:
        return ()
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise SettingError("cors_origins", f"is {given!r}, but it should be an origin or a list of them")
    return tuple(dict.fromkeys(_normalized(each) for text in texts for each in text.replace(",", " ").split()))


def _normalized(origin: str) -> str:
    """A browser's `Origin` header is compared as text, so any other spelling would never match."""
    if origin == "*":
        return origin
    if not (parts := _ORIGIN.fullmatch(origin.lower())) or int(parts[3] or 0) > 65535:
        raise SettingError("cors_origins", f"has {origin!r}, but an origin is '*' or like http://localhost:3000")
    scheme, host, port, path = parts.groups()
    if not host.isascii():
        raise SettingError("cors_origins", f"has {origin!r}, but a browser sends such a host in its xn-- form")
    is_port_sent = port is not None and int(port) != _DEFAULT_PORTS.get(scheme)
    normalized = f"{scheme}://{host}:{int(port)}" if is_port_sent else f"{scheme}://{host}"
    if path not in (None, "/"):
        raise SettingError("cors_origins", f"has {origin!r}, but an origin has no path: {normalized} admits the site")
    return normalized
