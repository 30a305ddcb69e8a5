"""Keeping large requests from holding up the replica's event loop, and with it every stream."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

LARGE_INPUT = 32 * 1024  # Bytes or characters.


async def read_without_blocking(reader: Callable[[bytes], T], wire: bytes) -> T:
    """Return `reader(wire)`. A large message is read in a thread, which would only slow a small one down."""
    return await asyncio.to_thread(reader, wire) if len(wire) > LARGE_INPUT else reader(wire)
