"""From a model's name to a runner that is ready to serve."""

import ctypes
import gc
import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.errors import StartupError
from foredraft.models import selfcheck
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.cpu.runner import CpuRunner, obstacle
from foredraft.models.group import Group
from foredraft.models.noise import SAMPLER_VERSION
from foredraft.models.plain import PlainRunner
from foredraft.models.runner import Runner
from foredraft.text.hub import first_line

# Goes up with any change to the bits that a kernel computes.
KERNELS_VERSION = 1
_TIMED_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 24, 64, 256)
_LONGEST_TIMED_SECONDS = 0.2


@dataclass(frozen=True)
class Target:
    runner: Runner
    dtype: str
    invariant: bool  # Whether a row's logits are independent of the batch, bit for bit.
    fingerprint: str
    warning: str | None  # Why the tuned kernels are not in use.


def load_target(
    name: str,
    device: str = "cpu",
    dtype: str = "auto",
    threads: int = 1,
    kernels: str = "invariant",
    group: Group | None = None,
) -> Target:
    """With a `group`, every rank makes this call at once, and gets a runner for its own shard."""
    with _loading(name, threads):
        checkpoint = Checkpoint(name)
        dtype = checkpoint.stored_dtype() if dtype == "auto" else dtype
        model = checkpoint.read(dtype, group)
        tuned = device == "cpu" and kernels == "invariant"
        runner, problem = _checked_cpu_runner(model, threads, group) if tuned else (None, None)
        invariant = runner is not None
        runner = runner or PlainRunner(model, device)
        del model
        # The probe's logits catch what no version number does, such as another math library behind the RoPE tables.
        parts = [checkpoint.digest(), dtype, device, runner.kernels, KERNELS_VERSION, SAMPLER_VERSION]
        probe = np.ascontiguousarray(selfcheck.probe_logits(runner, length=3))
        fingerprint = hashlib.sha256(repr(parts).encode() + probe.tobytes()).hexdigest()[:24]
    warning = problem and f"the tuned CPU kernels are off, because {problem}: decoding is slower and not repeatable"
    return Target(runner, dtype, invariant, f"fd{SAMPLER_VERSION}-{fingerprint}", warning)


def load_drafter(name: str, device: str = "cpu", threads: int = 1) -> Runner:
    """Its logits need not be faithful, so on a CPU its weights are quantised and nothing is checked."""
    with _loading(name, threads):
        checkpoint = Checkpoint(name)
        model = checkpoint.read(checkpoint.stored_dtype())
        tuned = device == "cpu" and not obstacle(model.config)
        runner: Runner = CpuRunner(model, threads, quantize=True) if tuned else PlainRunner(model, device)
        del model
        selfcheck.probe_logits(runner, length=1)  # Compiles the kernels.
    return runner


def time_passes(runner: Runner) -> dict[int, float]:
    """Seconds by the number of rows, up to where a pass gets slow. Empties the KV cache."""
    sizes = [rows for rows in _TIMED_ROWS if rows <= runner.shape.context_length]
    runner.reserve(pages_for(sizes[-1]))
    timings: dict[int, float] = {}
    for rows in sizes:
        samples = []
        for _ in range(2):
            start = time.perf_counter()
            runner.forward([Segment([0] * rows, 0, range(pages_for(rows)), min(rows, 24))])
            samples.append(time.perf_counter() - start)
        timings[rows] = min(samples)
        if len(timings) > 3 and timings[rows] > _LONGEST_TIMED_SECONDS:
            break
    return timings


def _checked_cpu_runner(model: Any, threads: int, group: Group | None) -> tuple[Runner | None, str | None]:
    if problem := obstacle(model.config):
        return None, problem
    runner = CpuRunner(model, threads, group=group)
    logits = selfcheck.probe_logits(runner)
    if not selfcheck.agrees_with_transformers(runner, logits, model):
        return None, "their logits differ from transformers'"
    if not selfcheck.is_invariant(runner, logits):
        return None, "their logits depend on the batch"
    return runner, None


@contextmanager
def _loading(name: str, threads: int) -> Iterator[None]:
    torch.set_num_threads(threads)
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # Whatever transformers, safetensors or torch make of a damaged file or a full device.
        raise StartupError(f"cannot load {name}: {first_line(error)}") from error
    gc.collect()  # The checkpoint stays mapped until the last tensor of it is gone.
    with suppress(AttributeError, OSError, TypeError):  # Only glibc has it, and only glibc needs it.
        ctypes.CDLL(None).malloc_trim(0)
