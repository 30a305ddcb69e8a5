"""Lay unquantised weights out as the tiles read them."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from enum import Enum

import numpy as np
import torch
import torch.nn.functional as F

from foredraft.models.backends.cpu.linear import PackedLinear
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.records import Floats
from foredraft.models.backends.cpu.tile import LINE, STRANDS, Format, tile_function
from foredraft.models.weights.matrix import Matrix

_STORED_FORMATS = {torch.float32: Format.FLOAT32, torch.float16: Format.FLOAT16, torch.bfloat16: Format.BFLOAT16}
_STAGGER_BYTES = 17 * LINE  # Strands that lie whole pages apart would all compete for the same sets of the caches.


class Arithmetic(Enum):
    """What a matrix product multiplies. All else in a pass is float32. The value ends `Runner.kernels`."""

    FLOAT32 = ""  # The weights as they are stored, by float32 rows.
    BFLOAT16 = "-bfloat16"  # bfloat16 weights, by rows that are rounded to the same type.
    INT8 = "-int8"  # Weights that are rounded to 8 bits, by rows in 16. For drafters.


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def allocate(shape: Sequence[int], dtype: type) -> np.ndarray:
    """Aligned zeros that take memory only once they are touched, in huge pages where the system has them."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    with contextlib.suppress(OSError):  # A kernel that was built without them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


class FloatPanels:
    """The panels of a matrix whose values are in `dtype`."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, arithmetic: Arithmetic) -> None:
        rounded = {Arithmetic.INT8: Format.INT8, Arithmetic.BFLOAT16: Format.DOTS}
        self._format = rounded.get(arithmetic, _STORED_FORMATS[dtype])
        self._width, self.inputs, self.outputs = inputs, padded(inputs), outputs
        self.is_rounded = arithmetic is Arithmetic.INT8
        self._scales = np.zeros(padded(outputs) if self.is_rounded else 0, np.float32)
        self._strand_bytes = padded(outputs) * self.inputs * (1 if self.is_rounded else dtype.itemsize) // STRANDS
        self.size = STRANDS * (self._strand_bytes + -self._strand_bytes % mmap.PAGESIZE + _STAGGER_BYTES)  # In bytes.

    def place(self, memory: np.ndarray) -> None:
        """Takes `size` bytes of zeros, and makes the `record`."""
        strands = memory.reshape(STRANDS, -1)[:, : self._strand_bytes]
        self._panels = strands.reshape((STRANDS, padded(self.outputs) // LANES, -1), copy=False)
        place = (self._panels.ctypes.data, self._panels.strides[0], self._panels.strides[1])
        self.record = PackedLinear(
            tile_function(), self._format, self.inputs, self.outputs, *place, Floats.of(self._scales)
        )

    def pack(self, pieces: Sequence[Matrix], rows: range) -> None:
        """Copies `rows`, which are whole panels and consist of these pieces."""
        block = pieces[0].dense() if len(pieces) == 1 else torch.cat([piece.dense() for piece in pieces])
        if any(padding := (0, -block.shape[1] % LANES, 0, -len(block) % LANES)):
            block = F.pad(block, padding)
        if self.is_rounded:
            block, self._scales[rows.start : rows.stop] = _round_to_int8(block)
        _deal(block, self._panels[:, rows.start // LANES : rows.stop // LANES])

    def read_rows(self, outputs: np.ndarray) -> np.ndarray:
        """The weights of these outputs, unless they are rounded: float32 [outputs, the matrix's inputs]."""
        words = self._panels.view(np.uint16 if self._format == Format.FLOAT16 else np.uint32)
        words = words.reshape(STRANDS, words.shape[1], -1, LINE // words.itemsize // LANES, LANES)
        rows = words[:, outputs // LANES, :, :, outputs % LANES].swapaxes(1, 2).copy().reshape(len(outputs), -1)
        if self._format in (Format.BFLOAT16, Format.DOTS):  # Each half of a word is the top of a float32.
            return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)[:, : self._width]
        return rows.view(np.float16 if self._format == Format.FLOAT16 else np.float32)[:, : self._width]


def _round_to_int8(block: torch.Tensor) -> tuple[torch.Tensor, np.ndarray]:
    """The codes, and each row's scale. NumPy does it, since torch's threads would spin while the target loads."""
    values = block.to(torch.float32, copy=True).numpy()
    scales = np.maximum(np.maximum(values.max(1), -values.min(1)), 1e-30) / 127
    values /= scales[:, None]
    return torch.from_numpy(np.rint(values, out=values).astype(np.int8)), scales


def _deal(weight: torch.Tensor, panels: np.ndarray) -> None:
    """Copies [outputs, inputs], both padded, into uint8 [strands, panels, bytes]."""
    word = torch.int16 if weight.dtype in (torch.int8, torch.float16) else torch.int32  # INT8 and BFLOAT16 go by pairs.
    words = weight.contiguous().view(word).numpy()
    per_line = LINE // LANES // words.itemsize
    source = words.reshape(len(words) // LANES, LANES, -1, STRANDS, per_line).transpose(3, 0, 2, 4, 1)
    panels.view(words.dtype).reshape(source.shape, copy=False)[:] = source
