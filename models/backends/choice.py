"""Which back ends a model tries, best first."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.backends.cpu import machine
from foredraft.models.backends.cpu.packing import Arithmetic
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.group import Group
from foredraft.models.program.operations import SLOPE_AND_CURVE, Activate
from foredraft.models.program.program import Program
from foredraft.models.runner import BackendRunner


class UnsupportedError(Exception):
    """A back end cannot run this program on this machine. The message says why, and begins with 'they'."""


@dataclass(frozen=True)
class Backend:
    """A way to run programs, and what it claims. The check at load holds it to that."""

    title: str
    build: Callable[[Program, Group | None], BackendRunner]
    invariant: bool = False  # A row's logits are independent of the batch, bit for bit.
    rounds_activations: bool = True  # What its matrix products read has the weights' type.
    samples_on_device: bool = False


def target_backends(device: str, kernels: str, dtype: torch.dtype, threads: int) -> list[Backend]:
    """`kernels` is the server's setting."""
    if kernels == "bfloat16" and dtype != torch.bfloat16:
        raise StartupError("kernels is 'bfloat16', but the weights have another type: set dtype to bfloat16 too")
    if _takes_triton(device):
        return [gpu_backend(device, vendor=kernels == "vendor"), torch_backend(device)]
    if kernels == "vendor":
        return [torch_backend(device)]
    if kernels == "bfloat16" and not machine.HAS_BFLOAT16_DOTS:
        raise StartupError("kernels is 'bfloat16', but this CPU lacks the AVX-512 BF16 instructions")
    arithmetic = Arithmetic.BFLOAT16 if kernels == "bfloat16" else Arithmetic.FLOAT32
    return [cpu_backend(threads, arithmetic), torch_backend(device)]


def drafter_backends(device: str, threads: int) -> list[Backend]:
    """A drafter's logits need not be faithful, so on a CPU its weights are quantised."""
    tuned = gpu_backend(device) if _takes_triton(device) else cpu_backend(threads, Arithmetic.INT8)
    return [tuned, torch_backend(device)]


def cpu_backend(threads: int, arithmetic: Arithmetic) -> Backend:
    def build(program: Program, group: Group | None) -> BackendRunner:
        if machine.INSTRUCTION_SET is None:
            raise UnsupportedError("they need AVX2 with FMA, or 64-bit Arm")
        _check_activations(program)
        return CpuRunner(program, threads, arithmetic, group)

    rounds = arithmetic is not Arithmetic.FLOAT32
    return Backend("the tuned CPU kernels", build, invariant=True, rounds_activations=rounds)


def gpu_backend(device: str, vendor: bool = False) -> Backend:
    """With `vendor`, the matrix products are cuBLAS's."""

    def build(program: Program, group: Group | None) -> BackendRunner:
        from foredraft.models.backends.gpu.runner import GpuRunner  # Triton comes only with torch's CUDA builds.

        if device != "cpu" and torch.cuda.get_device_capability(device) < (8, 0):
            raise UnsupportedError("they need compute capability 8.0")
        _check_activations(program)
        return GpuRunner(program, device, group, vendor)

    return Backend("the tuned GPU kernels", build, invariant=not vendor, samples_on_device=True)


def torch_backend(device: str) -> Backend:
    return Backend("torch's kernels", lambda program, group: TorchRunner(program, device, group))


def _takes_triton(device: str) -> bool:
    """Whether the GPU's kernels run. Tests have a CPU run them, in Triton's interpreter."""
    return device != "cpu" or os.environ.get("FOREDRAFT_INTERPRET_GPU") == "1"


def _check_activations(program: Program) -> None:
    for operation in program.operations:
        if isinstance(operation, Activate) and operation.function not in SLOPE_AND_CURVE:
            raise UnsupportedError(f"they lack the activation {operation.function!r}")
