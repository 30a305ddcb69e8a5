"""`make test-gpu`: the checks and then the timings, within ten minutes. docs/gpu.md describes its settings."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from support.card.stages import Report, Script, Stage, run_stages
from support.card.supervisor import Checks

HERE = Path(__file__).parent
BENCHMARKS = HERE.parents[1] / "benchmarks"

MOST_WORKERS = 12
CONTEXT_GIB = 1  # What CUDA takes for each process.
PATIENCE_SECONDS = 150  # For one check, with all of its kernels still to compile.

# In a process of its own, so that this one holds none of the card's memory.
DESCRIBE = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"make test-gpu needs an NVIDIA GPU, and torch {torch.__version__} sees none")
from importlib.metadata import version
versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers", "numba", "pytest"))
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, Python {sys.version.split()[0]}, {versions}")
print(torch.cuda.mem_get_info()[0] / 2**30)
"""


def stages(free_gib):
    """Their seconds may add up to 580, which leaves time to end what overruns."""
    workers = max(min(len(os.sched_getaffinity(0)), MOST_WORKERS, int(free_gib) // 5), 1)
    arguments = ["-c", HERE / "checks.ini", HERE, *setting("CHECKS")]
    checks = Checks(arguments, workers, free_gib - workers * CONTEXT_GIB, PATIENCE_SECONDS)
    return [
        Stage("The checks", 330, checks),
        Stage("The time of a step", 100, Script(BENCHMARKS / "gpu_steps.py", setting("STEPS"))),
        Stage("Both loops", 150, Script(BENCHMARKS / "gpu_pipeline.py", setting("PIPELINE"))),
    ]


def setting(name):
    """The words of one of make's variables."""
    return shlex.split(os.environ.get(name, ""))


def main():
    began = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the stages end their processes.
    described = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True, timeout=120)
    if described.returncode:
        sys.exit(described.stderr.strip())
    machine, free_gib = described.stdout.splitlines()[-2:]
    report = Report(Path(os.environ.get("OUT") or ".", "test-gpu.txt"))
    report.say(f"{machine}; {float(free_gib):.0f} GiB free")
    passed = run_stages(stages(float(free_gib)), report, began)
    print(f"\nThis report is in {report.path}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
