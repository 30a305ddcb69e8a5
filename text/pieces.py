"""The bytes that each token stands for. `tokenizers` decodes only to strings, which cannot hold half a character."""

import json
import re
from collections.abc import Callable
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


class Pieces:
    """Reads the decoder of a `tokenizers.Tokenizer`; raises ValueError unless it is byte-level or SentencePiece."""

    def __init__(self, backend: Any) -> None:
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": "none"}
        steps = {step["type"] for step in decoder.get("decoders", [decoder])}
        to_bytes: Callable[[str], bytes]
        if steps == {"ByteLevel"}:
            to_bytes = _byte_level
        elif steps <= _SENTENCEPIECE_STEPS:
            to_bytes = _with_byte_fallback if "ByteFallback" in steps else _sentencepiece
        else:
            raise ValueError(f"its decoder ({', '.join(sorted(steps))}) is neither byte-level nor SentencePiece")
        self.by_id: dict[int, bytes] = {index: to_bytes(token) for token, index in backend.get_vocab().items()}
        # SentencePiece marks the first word of a text with a space that is no part of it.
        self.first_space_is_a_marker: bool = backend.decoder.decode(["▁a"]) == "a"


def _byte_level(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF_CHARACTER[character] for character in token)
    except KeyError:  # An added token, which is stored as plain text.
        return token.encode()


def _sentencepiece(token: str) -> bytes:
    return token.replace("▁", " ").encode()


def _with_byte_fallback(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else _sentencepiece(token)
