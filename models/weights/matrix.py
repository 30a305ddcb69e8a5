"""A weight matrix as its checkpoint stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

_PIECE_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class Matrix:
    """[outputs, inputs] weights. Cutting one reads nothing, so a rank touches only its own part of the file."""

    stored: torch.Tensor  # A view into the mapped file.
    dtype: torch.dtype  # The type that it is served in.

    @property
    def outputs(self) -> int:
        return self.stored.shape[0]

    @property
    def inputs(self) -> int:
        return self.stored.shape[1]

    def rows(self, kept: range) -> "Matrix":
        return replace(self, stored=self.stored[kept.start : kept.stop])

    def columns(self, kept: range) -> "Matrix":
        return replace(self, stored=self.stored[:, kept.start : kept.stop])

    def dense(self) -> torch.Tensor:
        """The values in `dtype`. They may still be a view into the file."""
        return self.stored.to(self.dtype)

    def copy_to(self, device: torch.device) -> torch.Tensor:
        """The values in `dtype`, contiguous and aligned, in memory of their own.

        What is cut by columns, transposed or of another type is first put together in the host's memory, so it goes
        a piece at a time.
        """
        placed = torch.empty(self.stored.shape, dtype=self.dtype, device=device)
        step = max(_PIECE_BYTES // (self.inputs * self.dtype.itemsize), 1)
        for first in range(0, self.outputs, step):
            placed[first : first + step].copy_(self.stored[first : first + step])
        return placed


def joined_rows(matrices: Sequence[Matrix], kept: range) -> list[Matrix]:
    """The rows `kept` of the matrices stacked one under another, as pieces. Rows past the end are left out."""
    starts = accumulate((matrix.outputs for matrix in matrices), initial=0)
    pieces = [
        matrix.rows(range(max(kept.start - start, 0), max(kept.stop - start, 0)))
        for matrix, start in zip(matrices, starts, strict=False)
    ]
    return [piece for piece in pieces if piece.outputs]
