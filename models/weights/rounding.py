"""Rounds a matrix of floats to 8 or 4 bits as it is read. The codes are those of GGUF's Q8_0 and Q4_0."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from foredraft.models.weights.matrix import Matrix, QuantizedMatrix
from foredraft.models.weights.quantized import GROUP, INT4, INT8, Factor, Quantized


def to_int8(weights: torch.Tensor) -> Quantized:
    """Rounds to Q8_0. Each group's largest magnitude becomes 127, and halves are rounded away from zero."""
    groups = _groups(weights)
    scales = torch.maximum(groups.amax(2), -groups.amin(2)).abs_() / 127
    # With n = trunc(2x), x rounds to floor((n + (n > 0)) / 2). Adding a half to x itself could round on the way.
    doubled = groups.mul_(2 * _inverse(scales)).to(torch.int16)
    levels = doubled.add_(doubled > 0).bitwise_right_shift_(1)
    return Quantized(INT8, _codes(levels.add_(INT8.zero), weights), (Factor(scales.half(), GROUP),))


def to_int4(weights: torch.Tensor) -> Quantized:
    """Rounds to Q4_0.

    Each group's weight of the largest magnitude becomes -8, so that the level with no opposite is used.
    """
    groups = _groups(weights)
    scales = groups.gather(2, groups.abs().argmax(2, keepdim=True))[..., 0] / -8
    codes = groups.mul_(_inverse(scales)).add_(INT4.zero + 0.5).clamp_(0, 15)
    return Quantized(INT4, _codes(codes, weights), (Factor(scales.half(), GROUP),))


ROUNDINGS = {"int8": to_int8, "int4": to_int4}


def rounded(matrix: Matrix, rounding: Callable[[torch.Tensor], Quantized]) -> QuantizedMatrix:
    def read_rows(kept: range) -> Quantized:
        return rounding(matrix.rows(kept).dense())

    return QuantizedMatrix.of(read_rows, *matrix.shape).served_in(matrix.dtype)


def _groups(weights: torch.Tensor) -> torch.Tensor:
    """A float32 copy, [rows, groups, GROUP], that may be overwritten: fresh memory costs more than the arithmetic."""
    return F.pad(weights, (0, -weights.shape[1] % GROUP)).float().unflatten(1, (-1, GROUP))


def _inverse(scales: torch.Tensor) -> torch.Tensor:
    """1 / scales, or zero for a scale that float16 cannot tell from zero, whose inverse might overflow."""
    return torch.where(scales.abs() < 1e-30, 0, 1 / scales)[..., None]


def _codes(groups: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return groups.to(torch.uint8).flatten(1)[:, : weights.shape[1]]
