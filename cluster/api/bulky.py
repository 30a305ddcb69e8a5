"""Keeping large requests from holding up the replica's event loop, and with it every stream."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

BULKY = 32 * 1024  # Bytes or characters.


async def translate(reader: Callable[[bytes], T], wire: bytes) -> T:
    return await asyncio.to_thread(reader, wire) if len(wire) > BULKY else reader(wire)
