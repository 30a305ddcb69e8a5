"""Finding out early that a file cannot be written."""

import os
from pathlib import Path

from foredraft.decoding.errors import ForedraftError


def check_writable(path: Path) -> None:
    """Better to fail now than after the run. It leaves the path as it was."""
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise ForedraftError(f"cannot write {path}: {error.strerror}") from None
