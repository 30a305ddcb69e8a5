"""Runs stages one after another, each within its budget and whatever became of the others, and reports on them."""

import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from support.card import processes


class Report:
    """Goes to the terminal and to a file, which is complete up to the moment even if this process is killed."""

    def __init__(self, path):
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def say(self, text):
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)


class Stage(NamedTuple):
    title: str
    seconds: float  # It also gets what the stages before it have left over.
    run: Callable[[Report, float], bool]  # It takes a deadline by time.monotonic, and returns whether all went well.


@dataclass
class Script:
    """A stage that is one Python script, with the card to itself."""

    path: Path
    arguments: list[str]

    def __call__(self, report, deadline):
        before = report.path.stat().st_size
        process = processes.start([sys.executable, self.path, *self.arguments], report.path, PYTHONUNBUFFERED="1")
        try:
            status = process.wait(deadline - time.monotonic())
            outcome = f"it ended with status {status}"
        except subprocess.TimeoutExpired:
            status, outcome = None, "its time ran out"
        finally:
            processes.end(process)
        print(report.path.read_bytes()[before:].decode(errors="replace"), end="")
        if status != 0:
            report.say(f"\n{self.path.name} did not finish: {outcome}")
        return status == 0


def run_stages(stages, report, began):
    """Returns whether all went well. The first stage's time runs from `began`."""
    deadline, summary = began, []
    for stage in stages:
        deadline, start = deadline + stage.seconds, time.monotonic()
        report.say(f"\n== {stage.title}, for at most {deadline - start:.0f} s\n")
        try:
            passed = stage.run(report, deadline)
        except Exception:
            passed = False
            report.say(traceback.format_exc())
        summary.append((passed, f"{stage.title}, in {time.monotonic() - start:.0f} s"))
    report.say("\n== Summary\n")
    for passed, line in summary:
        report.say(f"{'passed' if passed else 'FAILED':8}{line}")
    return all(passed for passed, _ in summary)
