"""Reading and writing the files that users name."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from foredraft.decoding.errors import ForedraftError


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, and with any line ending turned into a newline."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ForedraftError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ForedraftError(f"{path}, line {line}: not UTF-8 or UTF-16 text; save it as UTF-8") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForedraftError(f"cannot write {path}: {error.strerror}") from None
