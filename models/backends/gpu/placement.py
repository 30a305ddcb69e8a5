"""Puts matrices on the card, a piece at a time and straight into their final rows, so that none is there twice."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from foredraft.models.backends.gpu.packing import PackedFormat
from foredraft.models.weights.matrix import Matrix, QuantizedMatrix, joined_rows


class Stack(NamedTuple):
    """Matrices of one format, one under another on the card."""

    values: torch.Tensor  # [outputs, inputs] in `dtype`, or with a format int32 [outputs, words]. It is contiguous.
    dtype: torch.dtype  # What the weights are multiplied in.
    format: PackedFormat | None = None
    sources: torch.Tensor | None = None  # int32, as in `Quantized`.

    @property
    def outputs(self) -> int:
        return len(self.values)

    @property
    def stored_inputs(self) -> int:
        return self.format.inputs if self.format else self.values.shape[1]


class _Storage(NamedTuple):
    """What matrices must have in common to be stacked. Dense ones have neither."""

    format: PackedFormat | None = None
    sources: tuple[int, ...] | None = None


class Placement:
    """Without `keeps_packed`, it makes quantised matrices dense."""

    def __init__(self, device: torch.device, keeps_packed: bool = True) -> None:
        self._device, self._keeps_packed = device, keeps_packed
        self._placed: dict[tuple[Matrix, ...], Stack] = {}  # So a table that is tied to the head is placed once.

    def stacks(self, matrices: Sequence[Matrix]) -> tuple[Stack, ...]:
        """The rows of `matrices` in their order, with a stack for each run of one format."""
        stacks = []
        for storage, run in groupby(matrices, self._storage):
            if (alike := tuple(run)) not in self._placed:
                self._placed[alike] = self._allocate(alike, storage)
                _fill(self._placed[alike].values, alike, storage.format)
            stacks.append(self._placed[alike])
        return tuple(stacks)

    def interleaved(self, matrices: Sequence[Matrix]) -> Stack | None:
        """[gates | units] with each gate's row followed by its unit's, or None if their formats differ."""
        storage, *others = set(map(self._storage, matrices))
        if others:
            return None
        stack = self._allocate(matrices, storage)
        units = stack.outputs // 2
        _fill(stack.values[0::2], joined_rows(matrices, range(units)), storage.format)
        _fill(stack.values[1::2], joined_rows(matrices, range(units, 2 * units)), storage.format)
        return stack

    def _storage(self, matrix: Matrix) -> _Storage:
        if not (self._keeps_packed and isinstance(matrix, QuantizedMatrix)):
            return _Storage()
        row = matrix.rows(range(1)).read()
        return _Storage(PackedFormat.of(row), None if row.sources is None else tuple(row.sources.tolist()))

    def _allocate(self, matrices: Sequence[Matrix], storage: _Storage) -> Stack:
        first, outputs = matrices[0], sum(matrix.outputs for matrix in matrices)
        width, dtype = (storage.format.words, torch.int32) if storage.format else (first.inputs, first.dtype)
        values = torch.empty((outputs, width), dtype=dtype, device=self._device)
        sources = torch.tensor(storage.sources, dtype=torch.int32).to(self._device) if storage.sources else None
        return Stack(values, first.dtype, storage.format, sources)


def _fill(rows: torch.Tensor, matrices: Sequence[Matrix], packed: PackedFormat | None) -> None:
    done = 0
    for matrix in matrices:
        for _, piece in matrix.pieces():
            values = packed.pack(piece.read()) if packed and isinstance(piece, QuantizedMatrix) else piece.dense()
            rows[done : done + piece.outputs].copy_(values)
            done += piece.outputs
