"""How kernels are compiled and cached."""

import hashlib
import logging
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import IndexDataCacheFile

logger = logging.getLogger(__name__)


def _source_digest() -> str:
    """A hash of every file with a kernel, and of the CPU back end's own folder, whose constants are compiled in too."""
    sources = {path: path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))}
    kernels = [source for path, source in sources.items() if b"@kernel" in source or path.parent.name == "cpu"]
    return hashlib.sha256(b"".join([numba.__version__.encode(), *kernels])).hexdigest()[:16]


def _cache_folder() -> str | None:
    """The folder for compiled kernels, or None if there is no place to write one.

    An embedded server's processes have its temporary folder as their home. So if the user's cache cannot be written,
    they still share one, which goes when the server does.
    """
    configured = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    for root in filter(None, (configured, "~/.cache")):
        with suppress(OSError, RuntimeError):  # The second is for a user who has no home at all.
            # Numba checks only the file that defines a function, and would serve stale code after an edit to one
            # that it calls. A folder for each state of the sources rules that out. Numba keys the entries by CPU.
            folder = Path(root).expanduser() / "foredraft" / SOURCE_DIGEST
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return str(folder)
    logger.warning("no cache can be written, so each process compiles its kernels anew: set XDG_CACHE_HOME")
    return None


class _CheckedFiles(IndexDataCacheFile):
    """One kernel's files in Numba's cache. A damaged entry counts as absent, so it is compiled and written anew.

    An entry holds its key and a checksum, since wrong machine code would crash the process rather than raise.
    """

    def save(self, key: Any, data: Any) -> None:
        entry = self._dump((key, data))
        with suppress(OSError):  # A full disk.
            super().save(key, (entry, hashlib.sha256(entry).digest()))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # Unpickling a damaged file can raise anything.
            entry, checksum = super().load(key)
            if hashlib.sha256(entry).digest() == checksum:
                saved_key, data = pickle.loads(entry)
                return data if saved_key == key else None
        return None

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):  # As above.
            return super()._load_index()
        return {}


SOURCE_DIGEST = _source_digest()
CACHE_FOLDER = _cache_folder()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, with strict IEEE arithmetic: vectorising a loop then never changes a bit.

    Kernels release the GIL and cannot allocate. That lets them skip reference counting, whose atomic updates
    would make the threads fight over every array that they share.
    """
    compiled = numba.njit(function, nogil=True, error_model="numpy", _nrt=False)
    if CACHE_FOLDER:
        _enable_caching(compiled)
    return compiled


def _enable_caching(compiled: Any) -> None:
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_FOLDER
    try:
        compiled.enable_caching()
    finally:
        numba.config.CACHE_DIR = previous
    compiled._cache._cache_file.__class__ = _CheckedFiles  # Numba has no hook for this. Its minor version is pinned.


def entry_point(compiled: Any) -> int:
    """Compiles a kernel whose arguments are all integers, and returns the address at which other kernels can call it.

    Called by name, it would be copied into its caller and the caller's callers, and compiled again in each.
    """
    arguments = [numba.int64] * compiled.py_func.__code__.co_argcount
    return numba.types.CompileResultWAP(compiled.get_compile_result(numba.void(*arguments))).address


def inlined(function: Callable[..., Any]) -> Any:
    """A part of the kernels that call it. Unlike a kernel, it may return a view of an array."""
    return numba.njit(function, inline="always", _nrt=False)
