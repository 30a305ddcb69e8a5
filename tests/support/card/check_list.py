"""The list of checks, in a file that the workers and their supervisor share."""

import fcntl
import json
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from enum import StrEnum


class State(StrEnum):
    WAITING = "not run"
    RUNNING = "running"
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    CRASHED = "crashed"
    HUNG = "hung"
    CUT_OFF = "cut off"  # The time for all checks ran out.


@dataclass
class Check:
    id: str  # pytest's.
    gib: float  # Of the card's memory, set aside while it runs.
    state: str = State.WAITING
    worker: int | None = None  # The id of the process that took it last.
    started: float = 0.0  # By time.monotonic, which is one clock for all processes.
    seconds: float = 0.0
    peak_gib: float = 0.0  # What torch really took.
    detail: str = ""  # What went wrong.


@contextmanager
def locked(folder):
    """The checks, most important first. Changes to them are saved at the end."""
    path, draft = folder / "checks.json", folder / "checks.new"
    with (folder / "checks.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        checks = [Check(**fields) for fields in json.loads(path.read_text())] if path.exists() else []
        yield checks
        draft.write_text(json.dumps(list(map(asdict, checks))))
        draft.replace(path)  # A process may be killed at any time.
