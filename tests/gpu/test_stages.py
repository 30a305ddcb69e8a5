"""The driver of `make test-gpu`, on checks and scripts that fail in every way."""

import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from support.card.stages import Report, Script, Stage, run_stages
from support.card.supervisor import Checks

HERE = Path(__file__).parent
HEADER = "import os, subprocess, sys, time\nfrom pathlib import Path\nimport pytest\nHERE = Path(__file__).parent\n"


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the checks in a source text. Returns whether all passed, and their states in the order of the report."""
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent))

    def run(source, workers=1, patience=60, more=()):
        (tmp_path / "check_them.py").write_text(HEADER + source)
        report = Report(tmp_path / "report.txt")
        arguments = ["-c", HERE / "checks.ini", f"--rootdir={tmp_path}", tmp_path, *more]
        passed = Checks(arguments, workers, 10, patience)(report, time.monotonic() + 60)
        lines = [line for line in report.path.read_text().splitlines() if " GiB  " in line]
        return passed, [(line.rpartition("::test_")[2], line[:8].strip()) for line in lines]

    return run


FAULTS = """
@pytest.mark.extra
def test_last(): pass
def test_illegal_access():
    os.environ["SPOILT"] = "1"
    raise RuntimeError("an illegal memory access")
def test_after_it(): assert "SPOILT" not in os.environ
def test_crash(): os.abort()
def test_hang(): time.sleep(60)
@pytest.mark.essential
def test_first(): pass
"""


def test_the_most_important_checks_come_first_and_no_fault_stops_the_others(check, tmp_path):
    (tmp_path / "check_broken.py").write_text("import what_is_missing")
    passed, ((broken, state), *states) = check(FAULTS, patience=1.5)
    assert not passed and broken.endswith("check_broken.py") and state == "failed"
    names = ["first", "illegal_access", "after_it", "crash", "hang", "last"]
    assert states == list(zip(names, ["passed", "failed", "passed", "crashed", "hung", "passed"], strict=True))
    report = (tmp_path / "report.txt").read_text()
    assert "an illegal memory access" in report and "in test_hang" in report and "what_is_missing" in report


CROWDED = """
@pytest.mark.gib(6)
@pytest.mark.parametrize("number", range(2))
def test_large(number):
    (HERE / "taken").mkdir()
    time.sleep(0.4)
    (HERE / "taken").rmdir()
def test_underestimated():
    first_try = not (HERE / "tried").exists()
    (HERE / "tried").touch()
    assert not first_try and not (HERE / "taken").exists(), "CUDA out of memory"
"""


def test_checks_run_together_only_if_they_fit_and_one_that_ran_out_of_memory_runs_again_alone(check):
    passed, states = check(CROWDED, workers=2)
    assert passed and len(states) == 3


def test_checks_that_the_time_does_not_reach_are_no_success(check, tmp_path, monkeypatch):
    def hurried():
        return time.monotonic() + 100 * (tmp_path / "begun").exists()

    monkeypatch.setattr("support.card.supervisor.time", SimpleNamespace(monotonic=hurried, sleep=time.sleep))
    source = "def test_slow(): (HERE / 'begun').touch(); time.sleep(60)\ndef test_next(): pass"
    passed, states = check(source, patience=200)
    assert not passed and states == [("slow", "cut off"), ("next", "not run")]


def test_a_worker_that_cannot_start_is_not_started_again_and_again(check, tmp_path):
    assert check("def test_it(): pass", more=["--no-such-flag"]) == (False, [])
    assert (tmp_path / "report.txt").read_text().count("unrecognized arguments") == 1


def test_a_script_that_overruns_is_ended_with_its_children_and_the_next_stage_keeps_its_time(tmp_path):
    (slow := tmp_path / "slow.py").write_text(
        "import subprocess, time\nprint(subprocess.Popen(['sleep', '60']).pid)\ntime.sleep(60)"
    )
    (quick := tmp_path / "quick.py").write_text("import sys\nprint(sys.argv[1])")
    report = Report(tmp_path / "out" / "report.txt")
    stages = [Stage("Slow", 1, Script(slow, [])), Stage("Quick", 30, Script(quick, ["6.3 ms"]))]
    assert not run_stages(stages, report, time.monotonic())
    text = report.path.read_text()
    assert all(words in text for words in ("its time ran out", "6.3 ms", "FAILED  Slow", "passed  Quick"))
    child = next(int(line) for line in text.splitlines() if line.isdigit())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
