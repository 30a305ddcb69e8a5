"""A quantised tensor of a GGUF file. It is cut and reordered with no byte read, until it is served as a matrix."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.weights.formats.gguf_blocks import READERS
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.quantized import GROUP, Factor, Quantized, take_columns
from foredraft.text.gguf.header import TensorInfo

# For each type of a block's main scale: integers of its size, and the bits that are all set in an infinity or a NaN.
_NOT_FINITE = {torch.float16: (torch.int16, 0x7C00), torch.float8_e8m0fnu: (torch.uint8, 0xFF)}


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix or a stack of them, which is indexed along its first dimension as a tensor is."""

    name: str
    info: TensorInfo  # Of the whole tensor in the file.
    blocks: np.ndarray  # uint8 [..., rows, blocks, bytes of a block], a view into the file.
    row_order: np.ndarray | None = None  # For each row, its place in `blocks`.
    head_order: np.ndarray | None = None  # The same for equal runs of columns.

    @classmethod
    def of(cls, name: str, info: TensorInfo, data: torch.Tensor) -> Self:
        return cls(name, info, data.numpy().reshape(*info.shape[:-1], -1, info.type.block_bytes))

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.blocks.shape[:-2] if self.row_order is None else self.row_order.shape
        return *rows, self.info.shape[-1]

    def __getitem__(self, index: int | slice | np.ndarray | tuple[slice, slice]) -> Self:
        if self.row_order is not None:
            return replace(self, row_order=self.row_order[index])
        if isinstance(index, np.ndarray):
            return replace(self, row_order=index)
        return replace(self, blocks=self.blocks[index])

    def matrix(self) -> QuantizedMatrix:
        if len(self.shape) != 2:
            raise self.not_a_matrix()
        return QuantizedMatrix.of(self._read_rows, *self.shape)

    def not_a_matrix(self) -> StartupError:
        stored = f"{self.info.file} stores {self.name} as {self.info.type.name}"
        return StartupError(f"{stored}, but only the matrices of products may be quantised")

    def _read_rows(self, kept: range) -> Quantized:
        quantized = READERS[self.info.type.name](self._blocks_of(slice(kept.start, kept.stop)))
        for factor in (*quantized.scales[:1], *quantized.offsets[:1]):
            integers, bits = _NOT_FINITE[factor.values.dtype]
            if (factor.values.view(integers).numpy() & bits == bits).any():
                raise StartupError(f"{self.info.file} is damaged: {self.name} has a scale that is not a finite number")
        return quantized if self.head_order is None else _with_heads_in(self.head_order, quantized)

    def _blocks_of(self, rows: slice) -> np.ndarray:
        return self.blocks[rows if self.row_order is None else self.row_order[rows]]


def spread(order: np.ndarray, size: int) -> np.ndarray:
    """From an order of heads to that of their rows or columns, of which each has `size`."""
    return (order[:, None] * size + np.arange(size)).ravel()


def _with_heads_in(order: np.ndarray, weights: Quantized) -> Quantized:
    """The same codes, with the heads of columns in that order. A factor that covers several heads is repeated."""
    head_size = weights.codes.shape[1] // len(order)
    columns = torch.from_numpy(spread(order, head_size))
    if head_size % GROUP:  # Groups cannot move whole, so the columns stay and the kernels gather their inputs.
        return replace(weights, sources=columns.argsort())

    def moved(factor: Factor) -> Factor:
        span = math.gcd(factor.span, head_size)
        return factor.at(columns[::span], span)

    scales, offsets = tuple(map(moved, weights.scales)), tuple(map(moved, weights.offsets))
    return Quantized(weights.codebook, take_columns(weights.codes, columns), scales, offsets)
