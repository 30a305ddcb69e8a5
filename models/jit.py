"""How kernels are compiled and cached."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def _source_digest() -> str:
    """A hash of every file with a kernel, and of the whole CPU back end, whose constants are compiled in too."""
    sources = {path: path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))}
    kernels = [source for path, source in sources.items() if b"@kernel" in source or path.parent.name == "cpu"]
    return hashlib.sha256(b"".join([numba.__version__.encode(), *kernels])).hexdigest()[:16]


def _cache_folder() -> str:
    # Numba checks only the file that defines a function, and would serve stale code after an edit to one that it
    # calls. A folder for each state of the sources rules that out. Numba itself keys the entries by CPU.
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(root) / "foredraft" / SOURCE_DIGEST
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return tempfile.mkdtemp(prefix="foredraft-kernels-")
    return str(folder)


SOURCE_DIGEST = _source_digest()
CACHE_FOLDER = _cache_folder()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, with strict IEEE arithmetic: vectorising a loop then never changes a bit.

    Kernels release the GIL and cannot allocate. That lets them skip reference counting, whose atomic updates
    would make the threads fight over every array that they share.
    """
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_FOLDER
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy", _nrt=False)
    finally:
        numba.config.CACHE_DIR = previous


def inlined(function: Callable[..., Any]) -> Any:
    """A part of the kernels that call it. Unlike a kernel, it may return a view of an array."""
    return numba.njit(function, inline="always", _nrt=False)
