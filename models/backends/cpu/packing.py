"""Lay weights out as the tiles read them."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from functools import partial
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F

from foredraft.models.backends.cpu.linear import PackedLinear
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.records import Floats
from foredraft.models.backends.cpu.tile import LINE, STRANDS, Format
from foredraft.models.program.operations import Linear
from foredraft.models.weights.matrix import Matrix, joined_rows

_STORED_FORMATS = {torch.float32: Format.FLOAT32, torch.float16: Format.FLOAT16, torch.bfloat16: Format.BFLOAT16}
_STAGGER_BYTES = 17 * LINE  # Strands that lay whole pages apart would all compete for the same sets of the caches.
_WEIGHTS_AT_ONCE = 1 << 19  # So that the temporaries stay in the cache.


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


class PackedWeights:
    """The matrices of a program's products. They share one block of `memory`, so that small ones get huge pages too."""

    def __init__(self, products: Sequence[Linear], dtype: torch.dtype, arithmetic: Arithmetic) -> None:
        rounded = {Arithmetic.INT8: Format.INT8, Arithmetic.BFLOAT16: Format.DOTS}
        self._format = rounded.get(arithmetic, _STORED_FORMATS[dtype])
        quantized = arithmetic is Arithmetic.INT8
        weight_bytes = 1 if quantized else dtype.itemsize
        strand_bytes = [padded(op.width) * padded(op.inputs[0].width) * weight_bytes // STRANDS for op in products]
        ends = list(accumulate(STRANDS * (size + -size % mmap.PAGESIZE + _STAGGER_BYTES) for size in strand_bytes))
        block = allocate([ends[-1]], np.uint8)
        self.memory = [block]
        self.linears: dict[Linear, PackedLinear] = {}  # Without their biases.
        self._panels_of: dict[Matrix, np.ndarray] = {}  # Of a matrix that is packed alone and unrounded.

        jobs = []
        for op, size, strands in zip(products, strand_bytes, np.split(block, ends[:-1]), strict=True):
            outputs, inputs = padded(op.width), padded(op.inputs[0].width)
            panels = strands.reshape(STRANDS, -1)[:, :size].reshape((STRANDS, outputs // LANES, -1), copy=False)
            self.memory.append(scales := np.zeros(outputs if quantized else 0, np.float32))
            place = (panels.ctypes.data, panels.strides[0], panels.strides[1])
            self.linears[op] = PackedLinear(self._format, inputs, op.width, *place, Floats.of(scales))
            if len(op.matrices) == 1 and not quantized:
                self._panels_of[op.matrices[0]] = panels
            step = padded(_WEIGHTS_AT_ONCE // inputs + 1)
            jobs += [partial(_pack, op, range(row, row + step), panels, scales) for row in range(0, outputs, step)]
        # Much of the time is the system's, giving out fresh pages. Quantising has torch's own threads.
        with ThreadPoolExecutor(1 if quantized else torch.get_num_threads()) as pool:
            list(pool.map(lambda job: job(), jobs))

    def row_reader(self, table: Matrix) -> Callable[[np.ndarray], np.ndarray]:
        """A function from row numbers to those rows in float32. A table that is also the head is not stored twice."""
        if table in self._panels_of:
            return partial(_unpack_rows, self._panels_of[table], self._format, table.inputs)
        values = table.copy_to(torch.device("cpu"))
        return lambda rows: values.index_select(0, torch.from_numpy(rows)).float().numpy()


def _pack(op: Linear, rows: range, panels: np.ndarray, scales: np.ndarray) -> None:
    """Copies some rows of a product's matrices to their panels. If there is room for `scales`, it quantises them."""
    pieces = [piece.dense() for piece in joined_rows(op.matrices, rows)]
    block = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    if any(padding := (0, -block.shape[1] % LANES, 0, -len(block) % LANES)):
        block = F.pad(block, padding)
    if scales.size:
        block, scales[rows.start : rows.stop] = _round_to_int8(block)
    _deal(block, panels[:, rows.start // LANES : rows.stop // LANES])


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


def _unpack_rows(panels: np.ndarray, format: Format, width: int, outputs: np.ndarray) -> np.ndarray:
    """The weights of these outputs: float32 [outputs, width]."""
    words = panels.view(np.uint16 if format == Format.FLOAT16 else np.uint32)
    words = words.reshape(STRANDS, words.shape[1], -1, LINE // words.itemsize // LANES, LANES)
    rows = words[:, outputs // LANES, :, :, outputs % LANES].swapaxes(1, 2).copy().reshape(len(outputs), -1)
    if format in (Format.BFLOAT16, Format.DOTS):  # Each half of a word is the top of a float32.
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)[:, :width]
    return rows.view(np.float16 if format == Format.FLOAT16 else np.float32)[:, :width]
