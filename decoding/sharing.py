"""Deriving something once for all the choices of a call.

Each choice is a request of its own, but their prompt, prediction and settings are equal, and may be very large.
"""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class Shared(Generic[T]):
    """Makes a value once for equal arguments, and forgets it when nothing else refers to it any more."""

    def __init__(self, make: Callable[..., T]) -> None:
        self._make = make
        self._values: WeakValueDictionary[Hashable, T] = WeakValueDictionary()

    def get(self, cache_salt: str, *arguments: Hashable) -> T:
        """`make(*arguments)`. Requests with different salts share nothing, so timing tells them nothing either."""
        key = (cache_salt, arguments)
        value = self._values.get(key)
        if value is None:
            value = self._values[key] = self._make(*arguments)
        return value
