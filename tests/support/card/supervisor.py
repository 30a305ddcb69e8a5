"""Runs checks in several pytest processes, and replaces a process that fails, crashes or hangs.

Compiling kernels takes most of the time, and a process compiles on one core. pytest-xdist would use the others too,
but it deals checks out ahead, whatever memory they need, and keeps a process that has lost the card.
"""

import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from support.card import processes
from support.card.check_list import State, locked

_POLL_SECONDS = 0.1
_LOG_CHARACTERS = 4000
# No plugin that happens to be installed, no download, and not a thread for every core in every worker.
_ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}


@dataclass
class Checks:
    """A stage of `stages.run_stages`."""

    arguments: list[str]  # pytest's.
    workers: int
    card_gib: float
    patience: float  # The seconds after which a check counts as hung.

    def __call__(self, report, deadline):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            checks = _Supervisor(self, Path(folder), report).run(deadline)
        for check in checks:
            if check.detail:
                report.say(f"\n--- {check.id}: {check.state}\n{check.detail}")
        counts = Counter(check.state for check in checks)
        report.say("\n" + (", ".join(f"{number} {state}" for state, number in counts.items()) or "no check was found"))
        return bool(counts) and counts.keys() <= {State.PASSED, State.SKIPPED}


class _Supervisor:
    def __init__(self, settings, folder, report):
        self._settings, self._folder, self._report = settings, folder, report
        self._logs = {}  # By the workers that have not ended.
        self._numbers, self._reported = count(), set()

    def run(self, deadline):
        """Returns all checks, once they are over or the deadline has come."""
        try:
            for _ in range(self._settings.workers):
                self._start_worker()
            while self._logs and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                with locked(self._folder) as checks:
                    for worker in list(self._logs):
                        self._look_after(worker, checks)
                self._tell([check for check in checks if check.state not in (State.WAITING, State.RUNNING)])
        finally:
            processes.end(*self._logs)
        with locked(self._folder) as checks:
            for check in checks:
                if check.state == State.RUNNING:
                    check.state, check.seconds = State.CUT_OFF, time.monotonic() - check.started
        self._tell(checks)
        return checks

    def _start_worker(self):
        settings, log = self._settings, self._folder / f"{next(self._numbers)}.log"
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "support.card.worker"]
        command += [f"--check-list={self._folder}", f"--card-gib={settings.card_gib}"]
        command += ["-o", f"faulthandler_timeout={0.9 * settings.patience}"]  # The log then shows where it hangs.
        self._logs[processes.start([*command, *settings.arguments], log, **_ENVIRONMENT)] = log

    def _look_after(self, worker, checks):
        """Ends a worker that hangs. If it has ended, settles its check and replaces it."""
        own = [check for check in checks if check.worker == worker.pid]
        running = next((check for check in own if check.state == State.RUNNING), None)
        hangs = running and time.monotonic() - running.started > self._settings.patience
        if worker.poll() is None and not hangs:
            return
        processes.end(worker)
        log = self._logs.pop(worker).read_text(errors="replace")[:_LOG_CHARACTERS]
        if running:
            running.state, running.detail = State.HUNG if hangs else State.CRASHED, log
            running.seconds = time.monotonic() - running.started
        if checks and not any(check.state == State.WAITING for check in checks):
            return
        if own:
            self._start_worker()
        else:  # Another would fare no better.
            self._report.say(f"a worker ended with status {worker.returncode} before its first check:\n{log}")

    def _tell(self, checks):
        for check in checks:
            if check.id not in self._reported:
                self._reported.add(check.id)
                self._report.say(f"{check.state:8}{check.seconds:5.0f} s{check.peak_gib:5.1f} GiB  {check.id}")
