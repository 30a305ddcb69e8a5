"""A matrix plus the product of two thin ones, with the same bits on every machine and however it is cut."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from foredraft.models.weights.matrix import Matrix

_EXACT_BITS = 53  # Of float64.


@dataclass(frozen=True, eq=False)
class LowRank:
    """scale * up @ down, where `up` is [outputs, rank] and `down` is [rank, inputs]."""

    up: torch.Tensor
    down: torch.Tensor
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    def dense(self) -> torch.Tensor:
        """The product in float64.

        A math library sums in an order of its own. So each row of `up` and each column of `down` is first rounded to
        whole units, of so few bits that every sum is exact: 24 at rank 16, and 22 at rank 256.
        """
        bits = (_EXACT_BITS - self.up.shape[1].bit_length()) // 2
        return (_in_whole_units(self.up, 1, bits) @ _in_whole_units(self.down, 0, bits)).mul_(self.scale)


def _in_whole_units(factor: torch.Tensor, dimension: int, bits: int) -> torch.Tensor:
    """Rounds to multiples of a power of two, of which the largest along `dimension` has at most 2**bits."""
    values = factor.double()
    peaks = values.abs().amax(dimension, keepdim=True).clamp(min=2.0**-200)
    units = peaks / torch.frexp(peaks).mantissa / 2**bits
    return (values / units).round() * units


@dataclass(frozen=True, eq=False)
class AdaptedMatrix(Matrix):
    """A stored matrix plus an adapter's update.

    The sum is made as rows are read, so a rank makes only its own part, and no copy of the model is held.
    """

    stored: torch.Tensor  # [outputs, inputs], a view into the mapped file.
    update: LowRank
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.update.shape

    def rows(self, kept: range) -> Self:
        cut = slice(kept.start, kept.stop)
        return replace(self, stored=self.stored[cut], update=replace(self.update, up=self.update.up[cut]))

    def columns(self, kept: range) -> Self:
        cut = slice(kept.start, kept.stop)
        return replace(self, stored=self.stored[:, cut], update=replace(self.update, down=self.update.down[:, cut]))

    def dense(self) -> torch.Tensor:
        merged = torch.empty(self.shape, dtype=self.dtype)
        for rows, piece in self.pieces():
            merged[rows] = piece.update.dense().add_(piece.stored).float()
        return merged
