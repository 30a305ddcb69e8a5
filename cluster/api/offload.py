"""Keeping large requests from holding up the replica's event loop, and with it every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LARGE_INPUT = 32 * 1024  # Bytes or characters.

# Reading holds the GIL, so more threads would read no faster, and the event loop would wait behind each of them.
_reading_pool = ThreadPoolExecutor(1, "read")


async def read_without_blocking(reader: Callable[[bytes], T], wire: bytes) -> T:
    """Return `reader(wire)`. A large message is read in a thread, which would only slow a small one down."""
    return await run_in(_reading_pool, lambda: reader(wire)) if len(wire) > LARGE_INPUT else reader(wire)


async def run_in(pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(pool, work)
