"""From a model's name to a runner that is ready to serve."""

import ctypes
import gc
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from itertools import repeat
from typing import Any

import numpy as np
import torch

from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.errors import StartupError, first_line
from foredraft.models import selfcheck
from foredraft.models.backends.cpu import machine
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.group import Group
from foredraft.models.parts import ACTIVATIONS, activation_name
from foredraft.models.plain import PlainRunner
from foredraft.models.runner import Draw, Runner, rank
from foredraft.models.sampling.noise import SAMPLER_VERSION
from foredraft.models.trial import describe, first_problem, try_kernels

# Goes up with any change to the bits that a kernel computes.
KERNELS_VERSION = 1
_TIMED_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 24, 64, 256)
_SLOW_SECONDS = 0.2
_TIMED_DRAW = Draw(key=0, temperature=1, top_k=0, top_p=1, min_p=0)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    runner: Runner
    dtype: str
    invariant: bool  # Whether a row's logits are independent of the batch, bit for bit.
    fingerprint: str
    warning: str | None  # Why the tuned kernels are not in use.


def resolve_device(wanted: str) -> str:
    """For a command that loads a model itself. In a server, placement decides."""
    if wanted != "cpu" and torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        raise StartupError("the device is cuda, but torch sees no GPU")
    return "cpu"


def load_target(
    name: str,
    device: str = "cpu",
    dtype: str = "auto",
    threads: int = 1,
    kernels: str = "invariant",
    group: Group | None = None,
) -> Target:
    """With a `group`, every rank makes this call at once, and gets a runner for its own shard."""
    with loading(name, threads):
        checkpoint = Checkpoint(name)
        dtype = checkpoint.stored_dtype() if dtype == "auto" else dtype
        model = checkpoint.read(dtype, group)
        runner, invariant, problem = choose_runner(model, device, threads, kernels, group)
        del model
        # The probe's logits catch what no version number does, such as another math library behind the RoPE tables.
        parts = [checkpoint.digest(), dtype, _device_kind(device), runner.kernels, KERNELS_VERSION, SAMPLER_VERSION]
        parts += [group.size] if group else []
        probe = np.ascontiguousarray(selfcheck.probe_logits(runner, length=3))
        fingerprint = hashlib.sha256(repr(parts).encode() + probe.tobytes()).hexdigest()[:24]
    where = "GPU" if takes_triton(device) else "CPU"
    warning = problem and f"the tuned {where} kernels are off, because {problem}: decoding is slower and not repeatable"
    return Target(runner, dtype, invariant, f"fd{SAMPLER_VERSION}-{fingerprint}", warning)


def choose_runner(
    model: Any, device: str, threads: int = 1, kernels: str = "invariant", group: Group | None = None
) -> tuple[Runner, bool, str | None]:
    """The best runner that passes its checks, whether it is invariant, and what is wrong with the better one."""
    triton, invariant, narrow = takes_triton(device), kernels != "vendor", kernels == "bfloat16"
    if narrow and model.dtype != torch.bfloat16:
        raise StartupError("kernels is 'bfloat16', but the weights have another type: set dtype to bfloat16 too")
    if narrow and not (triton or machine.HAS_BFLOAT16_DOTS):
        raise StartupError("kernels is 'bfloat16', but this CPU lacks the AVX-512 BF16 instructions")
    if not (triton or invariant):
        return PlainRunner(model, device), False, None

    def build(group: Group | None) -> Runner:
        if triton:
            return _gpu_runner(model, device, group, not invariant)
        return CpuRunner(model, threads, group=group, narrow=narrow)

    outcome: Runner | str | None = first_problem(_obstacle(model.config, device), group)
    outcome = outcome or try_kernels(build, selfcheck.make_reference(model, device, triton or narrow), invariant, group)
    if isinstance(outcome, str):
        gc.collect()  # A GPU has no room for the weights twice.
        return PlainRunner(model, device), False, outcome
    return outcome, invariant, None


def load_drafter(name: str, device: str = "cpu", threads: int = 1) -> Runner:
    """Its logits need not be faithful, so nothing is checked, and on a CPU its weights are quantised."""
    with loading(name, threads):
        checkpoint = Checkpoint(name)
        model = checkpoint.read(checkpoint.stored_dtype())
        runner = _tuned_drafter(model, device, threads) or PlainRunner(model, device)
        del model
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
            rank(runner, [Segment([0] * rows, 0, range(pages_for(rows)), min(rows, 24))], repeat(_TIMED_DRAW))
            samples.append(time.perf_counter() - start)
        timings[rows] = min(samples)
        # Rows are nearly free up to the height of a tile. A table that ended there would take all others for free too.
        if timings[rows] > (_SLOW_SECONDS if rows >= 12 else 5 * _SLOW_SECONDS) and len(timings) > 3:
            break
    return timings


def _tuned_drafter(model: Any, device: str, threads: int) -> Runner | None:
    if _obstacle(model.config, device):
        return None
    try:
        runner = _gpu_runner(model, device) if takes_triton(device) else CpuRunner(model, threads, quantize=True)
        selfcheck.probe_logits(runner, length=1)  # Compiles the kernels.
    except Exception as error:  # As for the target.
        logger.warning("the drafter's tuned kernels are off, because %s", describe(error))
        return None
    return runner


def takes_triton(device: str) -> bool:
    """Tests have a CPU take the GPU's path, in Triton's interpreter."""
    return device != "cpu" or os.environ.get("FOREDRAFT_INTERPRET_GPU") == "1"


def _gpu_runner(model: Any, device: str, group: Group | None = None, vendor: bool = False) -> Runner:
    from foredraft.models.backends.gpu.runner import GpuRunner  # Triton comes only with torch's CUDA builds.

    return GpuRunner(model, device, group, vendor)


def _obstacle(config: Any, device: str) -> str | None:
    """Why the tuned kernels cannot run this model here, if they cannot."""
    if not takes_triton(device) and machine.INSTRUCTION_SET is None:
        return "they need AVX2 with FMA, or 64-bit Arm"
    if device != "cpu" and torch.cuda.get_device_capability(device) < (8, 0):
        return "they need compute capability 8.0"
    return None if (name := activation_name(config)) in ACTIVATIONS else f"they lack the activation {name!r}"


def _device_kind(device: str) -> str:
    """Another card or compiler may round otherwise, in a place that a short probe does not reach."""
    if device == "cpu":
        return device
    compilers = [found.version for found in distributions(name="triton")]
    return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, Triton {compilers}"


@contextmanager
def loading(name: str, threads: int) -> Iterator[None]:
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
