"""Puts matrices on the card, a piece at a time and straight into their final rows, so that none is there twice."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from foredraft.models.backends.errors import UnsupportedError
from foredraft.models.backends.gpu.packing import PackedFormat
from foredraft.models.weights.matrix import Matrix, QuantizedMatrix, joined_rows

_Fill = Callable[[torch.Tensor, Sequence[Matrix], PackedFormat | None], None]
_UNLIKE_EXPERTS = "they need all experts of a layer in one format, with groups of the same sizes"


class Stack(NamedTuple):
    """Matrices of one format, one under another on the card.

    A stack of experts has a first dimension more, in its values and in its sources.
    """

    values: torch.Tensor  # [outputs, inputs] in `dtype`, or with a format int32 [outputs, words]. It is contiguous.
    dtype: torch.dtype  # What the weights are multiplied in.
    format: PackedFormat | None = None
    sources: torch.Tensor | None = None  # int32, as in `Quantized`.

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def stored_inputs(self) -> int:
        return self.format.inputs if self.format else self.values.shape[-1]


class _Storage(NamedTuple):
    """What matrices must have in common to be stacked. Dense ones have neither."""

    format: PackedFormat | None = None
    sources: tuple[int, ...] | None = None


class Placement:
    """Puts matrices on one device. Without `keeps_packed`, it makes quantised matrices dense."""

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
        _fill_interleaved(stack.values, matrices, storage.format)
        return stack

    def expert_stacks(self, experts: Sequence[Sequence[Matrix]], gated: bool = False) -> tuple[Stack, ...]:
        """One product of all experts. It is one stack, interleaved if `gated`, if each expert's matrices are alike.

        Otherwise there is a stack for the first matrix of all experts, one for the second, and so on.
        """
        storages = [list(map(self._storage, matrices)) for matrices in experts]
        if all(len(set(own)) == 1 for own in storages):
            return (self._expert_stack(experts, [own[0] for own in storages], _fill_interleaved if gated else _fill),)
        if len({tuple(matrix.outputs for matrix in matrices) for matrices in experts}) > 1:
            raise UnsupportedError(_UNLIKE_EXPERTS)
        return tuple(
            self._expert_stack([[matrices[at]] for matrices in experts], [own[at] for own in storages], _fill)
            for at in range(len(experts[0]))
        )

    def _expert_stack(self, experts: Sequence[Sequence[Matrix]], storages: Sequence[_Storage], fill: _Fill) -> Stack:
        """One stack of all experts.

        Each expert may have its own order of inputs, but one kernel reads them all, so they need one format.
        """
        packed, *others = {storage.format for storage in storages}
        if others:
            raise UnsupportedError(_UNLIKE_EXPERTS)
        stack = self._allocate([matrix for matrices in experts for matrix in matrices], _Storage(packed))
        values, sources = stack.values.unflatten(0, (len(experts), -1)), None
        for number, matrices in enumerate(experts):
            fill(values[number], matrices, packed)
        if any(storage.sources for storage in storages):
            orders = [storage.sources or range(stack.stored_inputs) for storage in storages]
            sources = torch.tensor(orders, dtype=torch.int32).to(self._device)
        return stack._replace(values=values, sources=sources)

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


def _fill_interleaved(rows: torch.Tensor, matrices: Sequence[Matrix], packed: PackedFormat | None) -> None:
    units = len(rows) // 2
    _fill(rows[0::2], joined_rows(matrices, range(units)), packed)
    _fill(rows[1::2], joined_rows(matrices, range(units, 2 * units)), packed)
