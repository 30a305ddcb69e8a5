"""Reading a text file however it was saved."""

import json
from pathlib import Path

from foredraft.decoding.errors import ForedraftError


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise ForedraftError(f"cannot read {path}: {error.strerror}") from None


def decode(content: bytes, source: str) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, and with any line ending turned into a newline."""
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ForedraftError(f"{source}, line {line}: not UTF-8 or UTF-16 text; save it as UTF-8") from None
