"""Which back ends a model tries, best first."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.backends.activations import Activation
from foredraft.models.backends.cpu import machine
from foredraft.models.backends.cpu.packing import Arithmetic
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.backends.errors import UnsupportedError
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.group import Group
from foredraft.models.program.operations import Activate, Conv, Experts, Gate
from foredraft.models.program.program import Program
from foredraft.models.runner import BackendRunner


@dataclass(frozen=True)
class Backend:
    """A way to run programs, and what it claims. The check at load holds it to that."""

    title: str
    build: Callable[[Program, Group | None], BackendRunner]
    invariant: bool = False  # A row's logits are independent of the batch, bit for bit.
    rounds_activations: bool = True  # What its matrix products read has the weights' type.
    int8_inputs: bool = False  # What its quantised products read has 8 bits.
    float16_cache: bool = False
    samples_on_device: bool = False


def target_backends(
    device: str, kernels: str, dtype: torch.dtype, threads: int, quantized: bool = False, kv_cache_dtype: str = "auto"
) -> list[Backend]:
    """The back ends that a target tries. `kernels` and `kv_cache_dtype` are the server's settings."""
    if kernels == "bfloat16" and quantized:
        raise StartupError("kernels is 'bfloat16', but the weights are quantised, and have kernels of their own")
    if kernels == "bfloat16" and dtype != torch.bfloat16:
        raise StartupError("kernels is 'bfloat16', but the weights have another type: set dtype to bfloat16 too")
    if kv_cache_dtype != "auto" and (_takes_triton(device) or kernels == "vendor"):
        raise StartupError(f"kv_cache_dtype is {kv_cache_dtype!r}, but only the tuned CPU kernels have a choice of it")
    if _takes_triton(device):
        return [gpu_backend(device, vendor=kernels == "vendor"), torch_backend(device)]
    if kernels == "vendor":
        return [torch_backend(device)]
    arithmetic = Arithmetic.BFLOAT16 if kernels == "bfloat16" else Arithmetic.FLOAT32
    float16_cache = quantized if kv_cache_dtype == "auto" else kv_cache_dtype == "float16"
    return [cpu_backend(threads, arithmetic, float16_cache, quantized), torch_backend(device)]


def drafter_backends(device: str, threads: int) -> list[Backend]:
    """The back ends that a drafter tries.

    A drafter's logits need not be faithful, so on a CPU its weights are quantised.
    """
    tuned = gpu_backend(device) if _takes_triton(device) else cpu_backend(threads, Arithmetic.INT8, float16_cache=True)
    return [tuned, torch_backend(device)]


def cpu_backend(threads: int, arithmetic: Arithmetic, float16_cache: bool = False, quantized: bool = False) -> Backend:
    def build(program: Program, group: Group | None) -> BackendRunner:
        if machine.INSTRUCTION_SET is None:
            raise UnsupportedError("they need AVX2 with FMA, or 64-bit Arm")
        _check_activations(program)
        return CpuRunner(program, threads, arithmetic, group, float16_cache)

    return Backend(
        "the tuned CPU kernels",
        build,
        invariant=True,
        rounds_activations=arithmetic is not Arithmetic.FLOAT32,
        int8_inputs=quantized,
        float16_cache=float16_cache,
    )


def gpu_backend(device: str, vendor: bool = False) -> Backend:
    """The Triton kernels. With `vendor`, the matrix products are cuBLAS's."""

    def build(program: Program, group: Group | None) -> BackendRunner:
        from foredraft.models.backends.gpu.runner import GpuRunner  # Triton comes only with torch's CUDA builds.

        if device != "cpu" and torch.cuda.get_device_capability(device) < (8, 0):
            raise UnsupportedError("they need compute capability 8.0")
        return GpuRunner(program, device, group, vendor)

    return Backend("the tuned GPU kernels", build, invariant=not vendor, samples_on_device=True)


def torch_backend(device: str) -> Backend:
    return Backend("torch's kernels", lambda program, group: TorchRunner(program, device, group))


def _takes_triton(device: str) -> bool:
    """Whether the GPU's kernels run. Tests have a CPU run them, in Triton's interpreter."""
    return device != "cpu" or os.environ.get("FOREDRAFT_INTERPRET_GPU") == "1"


def _check_activations(program: Program) -> None:
    """Declines a program whose activation the kernels lack, before the time is spent to pack its weights."""
    for op in program.operations:
        if isinstance(op, Activate | Gate | Experts | Conv):
            Activation.of(op.function)
