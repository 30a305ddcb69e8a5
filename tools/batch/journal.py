"""The output file, which is also the only record of how far a batch has come.

A kill may come at any moment, so the file changes in two ways only. A result is appended as one line, and the next run
drops a last line that was cut short. Or a whole new file takes its place by a rename.
"""

import codecs
import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.batch.jobs import ID_PREFIX, Job
from foredraft.tools.batch.results import Result, fingerprint_of
from foredraft.tools.files import writing

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()
_START_ANEW = "name another output file"

logger = logging.getLogger(__name__)


@contextmanager
def open_journal(path: Path, jobs: Sequence[Job]) -> Iterator["Journal"]:
    """Takes up an earlier run's file, less the lines that failed, or begins one. A refused file is untouched."""
    journal = Journal(path, jobs)
    try:
        journal.resume()
        yield journal
    finally:
        journal.close()


class Journal:
    """The results so far. While it is open, it holds a lock that keeps any other run from the file."""

    def __init__(self, path: Path, jobs: Sequence[Job]) -> None:
        self._name, self._path, self.jobs = path, Path(os.path.realpath(path)), jobs
        self._spans: dict[str, tuple[int, int]] = {}  # By a job's id: where its line starts in the file, and its size.
        self._fingerprints: set[str] = set()
        self.failures: dict[int, str] = {}  # A sentence for each, by the line of the input.
        if path.exists() and not path.is_file():
            raise ForedraftError(f"{path} is not a regular file, and a batch must be able to read its output again")
        with writing(path):
            self._file = self._locked(self._path)

    @property
    def done(self) -> int:
        return len(self._spans)

    def pending(self) -> list[Job]:
        return [job for job in self.jobs if job.id not in self._spans]

    def resume(self) -> None:
        known = {job.id for job in self.jobs}
        for result, span in self._read():
            if result["error"] is not None:
                continue
            if result["id"] not in known:
                changed = f"answers a request {result['custom_id']!r} that the input has changed or lost since"
                raise ForedraftError(f"{self._name} {changed}: delete that line of it, or {_START_ANEW}")
            self._spans.setdefault(result["id"], span)
            self._note_fingerprint(result)
        self.put_in_order()

    def record(self, job: Job, result: Result) -> None:
        line = json.dumps(result).encode() + b"\n"
        with writing(self._name):
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
        self._spans[job.id] = start, len(line)
        self._note_fingerprint(result)
        if result["error"] is not None:
            self.failures[job.line] = f"line {job.line} {job.fault or 'got: ' + str(result['error']['message'])}"

    def put_in_order(self) -> None:
        """Replaces the file with one that has just the results that count, in the order of the input."""
        scratch, spans = self._path.with_name(f".{self._path.name}.foredraft"), {}
        with writing(self._name):
            ordered = self._locked(scratch)  # Before the rename, so that the name is never without its lock.
            try:
                ordered.truncate(0)
                shutil.copymode(self._path, scratch)
                end = 0
                for job in self.jobs:
                    if span := self._spans.get(job.id):
                        line = _bare(os.pread(self._file.fileno(), span[1], span[0])) + b"\n"
                        spans[job.id] = end, len(line)
                        end += ordered.write(line)
                ordered.flush()
                os.fsync(ordered.fileno())
                scratch.replace(self._path)
            except BaseException:
                scratch.unlink(missing_ok=True)
                ordered.close()
                raise
        self._file.close()
        self._file, self._spans = ordered, spans

    def close(self) -> None:
        with writing(self._name):
            self._file.close()

    def _read(self) -> Iterator[tuple[Result, tuple[int, int]]]:
        """Each whole result, and where it stands."""
        end = self._file.seek(0)
        for number, line in enumerate(self._file, start=1):
            span, end = (end, len(line)), end + len(line)
            text = _bare(line)
            if result := _parse(text):
                yield result, span
                continue
            is_cut_short = not line.endswith(b"\n") and _LINE_START.startswith(text[: len(_LINE_START)])
            if text and not is_cut_short:
                raise ForedraftError(
                    f"{self._name}, line {number}: not a result of this command, in UTF-8; {_START_ANEW}"
                )

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # Its holder may have just replaced it.
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            file.close()
            raise ForedraftError(f"another batch is writing {self._name}")
        return file

    def _note_fingerprint(self, result: Result) -> None:
        if (fingerprint := fingerprint_of(result)) and fingerprint not in self._fingerprints:
            self._fingerprints.add(fingerprint)
            if len(self._fingerprints) == 2:
                mixed = "has replies of more than one model or set of flags: their system_fingerprint tells which"
                logger.warning("warning: %s %s", self._name, mixed)


def _bare(line: bytes) -> bytes:
    """The line without what an editor may add, or the zeros that a file can end in after a power cut."""
    return line.removeprefix(codecs.BOM_UTF8).rstrip(b"\0").strip()


def _parse(text: bytes) -> Result | None:
    try:
        result = json.loads(text.decode())
    except (ValueError, RecursionError):
        return None
    match result:
        case {"id": str(job_id), "custom_id": _, "response": _, "error": _} if job_id.startswith(ID_PREFIX):
            return result
    return None
