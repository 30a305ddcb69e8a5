"""Walking the JSON values that a chat is made of."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def levels(values: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield `values`, then the keys and values that they hold, then those that these hold, and so on."""
    level = list(values)
    while level:
        yield level
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                below += value.keys()
                below += value.values()
            elif isinstance(value, list):
                below += value
        level = below


def all_text(values: Iterable[Any]) -> str:
    """Every string within `values`, keys included, with a NUL between any two."""
    return "\0".join([value for level in levels(values) for value in level if isinstance(value, str)])


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A copy of `value` in which every string is changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): map_strings(change, each) for key, each in value.items()}
    if isinstance(value, list):
        return [map_strings(change, each) for each in value]
    return value
