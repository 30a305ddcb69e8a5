"""Lay weights out as the tiles read them."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from foredraft.models.cpu.linear import Linear
from foredraft.models.cpu.machine import LANES
from foredraft.models.cpu.tile import Format

FORMATS = {torch.float32: Format.FLOAT32, torch.float16: Format.FLOAT16, torch.bfloat16: Format.BFLOAT16}
_OUTPUTS_AT_ONCE = 1024  # Bounds the temporaries.


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def allocate(shape: Sequence[int], dtype: type) -> np.ndarray:
    """Aligned zeros that take memory only once they are touched, in huge pages where the system has them."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def stack(vectors: Sequence[torch.Tensor | None]) -> np.ndarray:
    """float32 [layers, size], or [layers, 0] for a parameter that the model lacks."""
    return np.stack([np.empty(0, np.float32) if v is None else v.detach().float().numpy() for v in vectors])


def _pack(weight: torch.Tensor, format: Format) -> np.ndarray:
    """[outputs, inputs] to uint8 [panels, bytes]."""
    weight = F.pad(weight, (0, -weight.shape[1] % LANES, 0, -weight.shape[0] % LANES))
    parts = []
    if format == Format.INT8:
        scales = weight.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / 127
        weight = (weight / scales).round().to(torch.int8)
        parts.append(scales.view(-1, LANES))
    if format in (Format.INT8, Format.BFLOAT16):
        weight = weight.contiguous().view(torch.int16 if format == Format.INT8 else torch.int32)  # Pairs of inputs.
    parts.append(weight.unflatten(0, (-1, LANES)).transpose(1, 2).flatten(1))
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1).numpy()


def pack_linear(layers: Sequence[Sequence[tuple[torch.Tensor, torch.Tensor | None]]], quantize: bool) -> Linear:
    """Each layer's (weight, bias) pairs share their input and are joined. Unless quantised, no weight is rounded."""
    sample = layers[0][0][0]
    format = Format.INT8 if quantize else FORMATS[sample.dtype]
    outputs = sum(len(weight) for weight, _ in layers[0])
    panels = allocate((len(layers), padded(outputs) // LANES, _pack(sample[:1], format).shape[1]), np.uint8)
    for packed, parts in zip(panels, layers, strict=True):
        weight = parts[0][0] if len(parts) == 1 else torch.cat([weight for weight, _ in parts])
        for first in range(0, outputs, _OUTPUTS_AT_ONCE):
            block = _pack(weight[first : first + _OUTPUTS_AT_ONCE], format)
            packed[first // LANES :][: len(block)] = block
    biases = [[bias for _, bias in parts if bias is not None] for parts in layers]
    return Linear(int(format), padded(sample.shape[1]), panels, stack([torch.cat(b) if b else None for b in biases]))
