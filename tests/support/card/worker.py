"""A pytest plugin that takes checks from the shared list, one at a time, as the card's memory allows.

Its process ends at its first failure, since that may have left CUDA unusable. The supervisor starts another.
"""

import gc
import os
import sys
import time
from pathlib import Path

import pytest

from support.card.check_list import Check, State, locked

USUAL_GIB = 3  # For a check with no `gib` mark.
_POLL_SECONDS = 0.2


def pytest_addoption(parser):
    parser.addoption("--check-list", type=Path, help="the folder of the shared list")
    parser.addoption("--card-gib", type=float, help="the memory for all checks that run at once")


def pytest_configure(config):
    config.pluginmanager.register(Worker(config.option.check_list, config.option.card_gib))


class Worker:
    def __init__(self, folder, card_gib):
        self._folder, self._card_gib = folder, card_gib
        self._uncollected, self._reports = [], []

    def pytest_collectreport(self, report):
        if report.failed:
            self._uncollected.append(Check(report.nodeid, 0, State.FAILED, detail=report.longreprtext))

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        result = yield
        if cuda := _cuda():
            cuda.synchronize()  # A kernel's fault shows only now, and would else be blamed on the next check.
        return result

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in sorted(session.items, key=_rank)}
        with locked(self._folder) as checks:
            if not checks:
                checks += [*self._uncollected, *(Check(name, _gib(item)) for name, item in items.items())]
        gc.freeze()  # Else the collection after each check walks all of torch and transformers.
        while name := self._take():
            self._reports = []
            session.config.hook.pytest_runtest_protocol(item=items[name], nextitem=None)
            failures = [report.longreprtext for report in self._reports if report.failed]
            if failures:
                self._finish(name, State.FAILED, "\n".join(failures))
                break
            _release_memory()
            self._finish(name, State.SKIPPED if any(report.skipped for report in self._reports) else State.PASSED)
            if _cuda() and items[name].get_closest_marker("spoils_cuda"):
                break
        gc.unfreeze()
        return True

    def _take(self):
        """Waits for the most important check that fits beside those that run. None if no check is left."""
        while True:
            with locked(self._folder) as checks:
                waiting = [check for check in checks if check.state == State.WAITING]
                taken = sum(check.gib for check in checks if check.state == State.RUNNING)
                for check in waiting:
                    if not taken or taken + check.gib <= self._card_gib:
                        check.state, check.worker, check.started = State.RUNNING, os.getpid(), time.monotonic()
                        return check.id
            if not waiting:
                return None
            time.sleep(_POLL_SECONDS)

    def _finish(self, name, state, detail=""):
        with locked(self._folder) as checks:
            check = next(check for check in checks if check.id == name)
            check.state, check.detail, check.seconds = state, detail, time.monotonic() - check.started
            if cuda := _cuda():
                check.peak_gib = cuda.max_memory_reserved() / 2**30
                cuda.reset_peak_memory_stats()
            # The marks are estimates, and the fault may be a neighbour's. So it gets one more try, alone.
            if "out of memory" in detail and check.gib < self._card_gib:
                check.state, check.gib = State.WAITING, self._card_gib


def _rank(item):
    return 0 if item.get_closest_marker("essential") else 2 if item.get_closest_marker("extra") else 1


def _gib(item):
    mark = item.get_closest_marker("gib")
    return mark.args[0] if mark else USUAL_GIB


def _cuda():
    """torch.cuda, if this process has used the card."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _release_memory():
    if cuda := _cuda():
        gc.collect()
        cuda.empty_cache()
