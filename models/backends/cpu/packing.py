"""Lay weights out as the tiles read them."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F

from foredraft.models.backends.cpu.linear import Linear
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.tile import LINE, STRANDS, Format

FORMATS = {torch.float32: Format.FLOAT32, torch.float16: Format.FLOAT16, torch.bfloat16: Format.BFLOAT16}
_STAGGER_BYTES = 17 * LINE  # Strands that lay whole pages apart would all compete for the same sets of the caches.
_WEIGHTS_AT_ONCE = 1 << 19  # So that the temporaries stay in the cache.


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


def _deal(weight: torch.Tensor, panels: np.ndarray) -> None:
    """Copy [outputs, inputs], both padded, into uint8 [strands, panels, bytes]."""
    word = torch.int16 if weight.dtype in (torch.int8, torch.float16) else torch.int32  # INT8 and BFLOAT16 go by pairs.
    words = weight.contiguous().view(word).numpy()
    per_line = LINE // LANES // words.itemsize
    source = words.reshape(len(words) // LANES, LANES, -1, STRANDS, per_line).transpose(3, 0, 2, 4, 1)
    panels.view(words.dtype).reshape(source.shape, copy=False)[:] = source


def _rows(weights: Sequence[torch.Tensor], first: int, end: int) -> torch.Tensor:
    """As if from all of `weights` joined, which would be a copy."""
    starts = accumulate(map(len, weights), initial=0)
    pieces = [w[max(first - start, 0) : max(end - start, 0)] for w, start in zip(weights, starts, strict=False)]
    pieces = [piece for piece in pieces if len(piece)]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def pack_linear(layers: Sequence[Sequence[tuple[torch.Tensor, torch.Tensor | None]]], quantize: bool) -> Linear:
    """Each layer's (weight, bias) pairs share their input and are joined. Unless quantised, no weight is rounded."""
    sample = layers[0][0][0]
    outputs, inputs = padded(sum(len(weight) for weight, _ in layers[0])), padded(sample.shape[1])
    strand_bytes = outputs * inputs * (1 if quantize else sample.itemsize) // STRANDS
    strands = allocate((len(layers), STRANDS, strand_bytes + -strand_bytes % mmap.PAGESIZE + _STAGGER_BYTES), np.uint8)
    panels = strands[..., :strand_bytes].reshape((len(layers), STRANDS, outputs // LANES, -1), copy=False)
    scales = np.zeros((len(layers), outputs if quantize else 0), np.float32)
    step = padded(_WEIGHTS_AT_ONCE // inputs + 1)

    def pack(layer: int) -> None:
        for first in range(0, outputs, step):
            block = _rows([weight for weight, _ in layers[layer]], first, first + step)
            if any(padding := (0, inputs - block.shape[1], 0, -len(block) % LANES)):
                block = F.pad(block, padding)
            if quantize:
                steps = block.abs().amax(1).float().clamp_min(1e-30) / 127
                block = (block / steps[:, None]).round().to(torch.int8)
                scales[layer, first : first + len(block)] = steps.numpy()
            _deal(block, panels[layer, :, first // LANES : (first + len(block)) // LANES])

    # Much of the time is the system's, giving out fresh pages. Quantising has torch's own threads.
    with ThreadPoolExecutor(1 if quantize else torch.get_num_threads()) as pool:
        list(pool.map(pack, range(len(layers))))
    biases = [[bias for _, bias in parts if bias is not None] for parts in layers]
    format = Format.INT8 if quantize else FORMATS[sample.dtype]
    return Linear(int(format), inputs, panels, scales, stack([torch.cat(b) if b else None for b in biases]))


def unpack_rows(linear: Linear, outputs: np.ndarray) -> np.ndarray:
    """The weights of these outputs of a single unquantised layer: float32 [outputs, inputs]."""
    words = linear.panels[0].view(np.uint16 if linear.format == Format.FLOAT16 else np.uint32)
    words = words.reshape(STRANDS, words.shape[1], -1, LINE // words.itemsize // LANES, LANES)
    rows = words[:, outputs // LANES, :, :, outputs % LANES].swapaxes(1, 2).copy().reshape(len(outputs), -1)
    if linear.format in (Format.BFLOAT16, Format.DOTS):  # Each half of a word is the top of a float32.
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return rows.view(np.float16 if linear.format == Format.FLOAT16 else np.float32).astype(np.float32)
