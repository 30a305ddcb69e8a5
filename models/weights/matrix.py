"""A weight matrix as its checkpoint stores it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch

from foredraft.models.weights.quantized import Quantized

_WEIGHTS_PER_PIECE = 2**21


class Matrix(ABC):
    """[outputs, inputs] weights. Cutting one reads nothing, so a rank touches only its own part of the file."""

    dtype: torch.dtype  # The type that it is served in. A quantised one has it only when it is made dense.

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def rows(self, kept: range) -> Self:
        """The matrix with only the rows `kept`. Those past the end are left out."""

    @abstractmethod
    def columns(self, kept: range) -> Self: ...

    @abstractmethod
    def dense(self) -> torch.Tensor:
        """The values in `dtype`. They may still be a view into the file."""

    @property
    def outputs(self) -> int:
        return self.shape[0]

    @property
    def inputs(self) -> int:
        return self.shape[1]

    def served_in(self, dtype: torch.dtype) -> Self:
        return replace(self, dtype=dtype)  # type: ignore[type-var]

    def pieces(self) -> Iterator[tuple[slice, Self]]:
        """A few rows at a time, with their numbers, for work that would otherwise hold the matrix twice."""
        step = max(_WEIGHTS_PER_PIECE // self.inputs, 1)
        for first in range(0, self.outputs, step):
            yield slice(first, first + step), self.rows(range(first, first + step))

    def copy_to(self, device: torch.device) -> torch.Tensor:
        """The values in `dtype`, contiguous and aligned, in memory of their own."""
        placed = torch.empty(self.shape, dtype=self.dtype, device=device)
        for rows, piece in self.pieces():
            placed[rows].copy_(piece.dense())
        return placed

    def equals(self, other: "Matrix") -> bool:
        pairs = zip(self.pieces(), other.pieces(), strict=True)
        return all(torch.equal(ours.dense(), theirs.dense()) for (_, ours), (_, theirs) in pairs)


@dataclass(frozen=True, eq=False)
class FloatMatrix(Matrix):
    stored: torch.Tensor  # A view into the mapped file.
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[0], self.stored.shape[1]

    def rows(self, kept: range) -> Self:
        return replace(self, stored=self.stored[kept.start : kept.stop])

    def columns(self, kept: range) -> Self:
        return replace(self, stored=self.stored[:, kept.start : kept.stop])

    def dense(self) -> torch.Tensor:
        return self.stored.to(self.dtype)


@dataclass(frozen=True, eq=False)
class QuantizedMatrix(Matrix):
    """A matrix of codes and scales, which are read on demand. A format's reader makes one with `QuantizedMatrix.of`."""

    read_rows: Callable[[range], Quantized]  # Any rows within the matrix. All have the same spans, types and sources.
    kept_rows: range
    kept_columns: range
    is_cut: bool = False  # Whether any columns are left out.
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, read_rows: Callable[[range], Quantized], outputs: int, inputs: int) -> Self:
        return cls(read_rows, range(outputs), range(inputs))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.kept_rows), len(self.kept_columns)

    def rows(self, kept: range) -> Self:
        return replace(self, kept_rows=self.kept_rows[kept.start : kept.stop])

    def columns(self, kept: range) -> Self:
        return replace(self, kept_columns=self.kept_columns[kept.start : kept.stop], is_cut=True)

    def read(self) -> Quantized:
        """All of its codes and scales. A large matrix is better read in `pieces`."""
        whole_rows = self.read_rows(self.kept_rows)
        return whole_rows.columns(self.kept_columns) if self.is_cut else whole_rows

    def dense(self) -> torch.Tensor:
        return self.read().dense().to(self.dtype)


def joined_rows(matrices: Sequence[Matrix], kept: range) -> list[Matrix]:
    """The rows `kept` of the matrices stacked one under another, as pieces. Rows past the end are left out."""
    starts = accumulate((matrix.outputs for matrix in matrices), initial=0)
    pieces = [
        matrix.rows(range(max(kept.start - start, 0), max(kept.stop - start, 0)))
        for matrix, start in zip(matrices, starts, strict=False)
    ]
    return [piece for piece in pieces if piece.outputs]
