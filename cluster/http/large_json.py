"""JSON that is encoded and sent a little at a time. At once, a reply with many logprobs would take seconds."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice
from typing import Any

from fastapi.responses import StreamingResponse

_PIECE_BYTES = 64 * 1024
_PIECE_ITEMS = 4096

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class EncodedArray:
    """A JSON array that keeps its items as text, in a tenth of the memory and out of the garbage collector's sight."""

    def __init__(self) -> None:
        self.items = bytearray()  # With commas, but no brackets.

    @classmethod
    async def of(cls, items: Iterable[Any]) -> "EncodedArray":
        """Encode a long list, and let other streams have their turns."""
        array, left = cls(), iter(items)
        while some := list(islice(left, _PIECE_ITEMS)):
            array.extend(some)
            await asyncio.sleep(0)
        return array

    def extend(self, items: list[Any]) -> None:
        if items and self.items:
            self.items += b","
        self.items += _encode(items)[1:-1].encode()


class LargeJsonResponse(StreamingResponse):
    """A value, which may hold `EncodedArray`s, as a body of known length."""

    def __init__(self, value: Any) -> None:
        parts = list(_parts(value))
        headers = {"Content-Length": str(sum(map(len, parts)))}
        super().__init__(_in_pieces(parts), headers=headers, media_type="application/json")


def _parts(value: Any) -> Iterator[bytes | bytearray]:
    match value:
        case EncodedArray():
            yield from (b"[", value.items, b"]")
        case dict():
            yield b"{"
            for place, (key, item) in enumerate(value.items()):
                yield f"{',' if place else ''}{_encode(key)}:".encode()
                yield from _parts(item)
            yield b"}"
        case list():
            yield b"["
            for place, item in enumerate(value):
                yield b"," if place else b""
                yield from _parts(item)
            yield b"]"
        case _:
            yield _encode(value).encode()


async def _in_pieces(parts: list[bytes | bytearray]) -> AsyncIterator[bytes]:
    piece = bytearray()
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            piece += part[start : start + _PIECE_BYTES]
            if len(piece) >= _PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
                await asyncio.sleep(0.001)  # Other streams get a turn, and the pieces do not pile up into one message.
    yield bytes(piece)
