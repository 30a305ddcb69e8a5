"""Takes apart a projection that a checkpoint has fused from several, so that each part is a product of its own.

Tensor parallelism can divide a block only if every input of it comes straight from its own product.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.matrix import Matrix
from foredraft.models.weights.tensors import Weights


class Part(NamedTuple):
    """Some outputs of a projection."""

    matrices: list[Matrix]
    bias: torch.Tensor | None


def split(w: Weights, inputs: int, sizes: Sequence[int], repeats: int = 1, bias: bool = False) -> list[Part]:
    """A part for each of `sizes`. The module's outputs are runs of those sizes, and that pattern `repeats`."""
    period = sum(sizes)
    matrix = w.weight.matrix(repeats * period, inputs)
    biases = w.bias.floats(repeats * period).view(repeats, period) if bias else None
    parts = []
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        runs = [matrix.rows(range(stop - size, stop)) for stop in range(end, matrix.outputs + 1, period)]
        parts.append(Part(runs, None if biases is None else biases[:, end - size : end].flatten()))
    return parts


def whole(w: Weights, inputs: int, outputs: int, bias: bool = False) -> Part:
    """A module that is not fused, to be joined with parts of one that is."""
    return split(w, inputs, [outputs], bias=bias)[0]


def project(b: Builder, x: Operation, *parts: Part) -> Operation:
    """The parts' products with `x`, side by side. All have a bias, or none."""
    biases = [part.bias for part in parts if part.bias is not None]
    matrices = [matrix for part in parts for matrix in part.matrices]
    return b.multiply(x, *matrices, bias=torch.cat(biases) if biases else None)
