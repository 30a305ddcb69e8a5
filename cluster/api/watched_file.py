"""A file of secrets that is read again when it changes, as when Kubernetes updates a mounted Secret."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from foredraft.cluster.text_files import read_text
from foredraft.decoding.errors import ForedraftError, StartupError

logger = logging.getLogger(__name__)

T = TypeVar("T")


class WatchedFile(Generic[T]):
    def __init__(self, path: Path, parse: Callable[[str, str], T]) -> None:
        """`parse` takes the text and the file's name. Its `ForedraftError` ends the start, and later only warns."""
        self._path, self._parse = path, parse
        self._stamp = self._current_stamp()
        try:
            self._content = parse(read_text(path), str(path))
        except ForedraftError as error:
            raise StartupError(str(error)) from None

    @property
    def content(self) -> T:
        """What the file holds now, or what it last held that was sound."""
        if (stamp := self._current_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self._content = self._parse(read_text(self._path), str(self._path))
            except ForedraftError as error:
                logger.warning("%s; the keys from before stay in force", error)
        return self._content

    def _current_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size
