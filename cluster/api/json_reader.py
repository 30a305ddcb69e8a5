"""Parsing a caller's JSON, once it is known to hold no more values than the limit.

A parser holds the GIL, and makes up to 100 bytes of objects out of 3 bytes of text. Counting needs no objects.
"""

import re
from typing import Any

from pydantic_core import from_json

from foredraft.cluster import limits
from foredraft.decoding.errors import InvalidRequestError

_WHITESPACE = b" \t\r\n"
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'[{,:"'))
_LISTED_SCALARS = re.compile(b",,+")  # Nothing but a number, true, false or null can have stood between two of these.


class JsonReader:
    """Reads texts that have one limit in common, such as the arguments of all the calls in a chat."""

    def __init__(self, name: str, *, has_token_ids: bool = False, allow_inf_nan: bool = False) -> None:
        """`name` is for refusals. With `has_token_ids`, numbers in lists count toward the higher limit of those."""
        self._name = name
        self._has_token_ids = has_token_ids
        self._allow_inf_nan = allow_inf_nan
        self._values = 0

    def read(self, text: bytes) -> Any:
        """Return the value. Raise ValueError if it is malformed, and `InvalidRequestError` if it is too large."""
        self._values += self._count_values(text)
        if self._values > limits.MAX_JSON_VALUES:
            raise self._too_many("JSON values", limits.MAX_JSON_VALUES)
        return from_json(text, allow_inf_nan=self._allow_inf_nan)

    def read_object(self, text: str) -> dict[str, Any] | None:
        """Return the object that `text` holds, or None if it holds none. An empty text is an empty object."""
        try:
            value = self.read(text.encode() or b"{}")
        except ValueError:
            return None
        return value if isinstance(value, dict) else None

    def _count_values(self, text: bytes) -> int:
        """How many values there are, keys aside. A parser makes no more than that of a malformed text."""
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        if unescaped.count(b'"') > 4 * limits.MAX_JSON_VALUES:  # A value and its key have at most four.
            raise self._too_many("JSON values", limits.MAX_JSON_VALUES)
        outside_strings = b'"'.join(unescaped.split(b'"')[::2]).translate(None, _WHITESPACE)
        empty_containers = outside_strings.count(b"[]") + outside_strings.count(b"{}")
        structure = outside_strings.translate(None, _ALL_BUT_STRUCTURE)
        # Each value but the outermost follows a comma, or is the first in its container.
        values = 1 + sum(map(structure.count, (b",", b"[", b"{"))) - empty_containers
        if not self._has_token_ids:
            return values
        if values > limits.MAX_TOKEN_IDS:
            raise self._too_many("token ids and other values", limits.MAX_TOKEN_IDS)
        return values - (len(structure) - len(_LISTED_SCALARS.sub(b",", structure)))

    def _too_many(self, unit: str, limit: int) -> InvalidRequestError:
        return InvalidRequestError(f"there are too many {unit} in {self._name}; the limit is {limit}")
