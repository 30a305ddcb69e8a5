"""Takes apart a projection that a checkpoint has fused from several, so that each part is a product of its own.

Tensor parallelism can divide a block only if every input of it comes straight from its own product.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.matrix import Matrix, joined_rows
from foredraft.models.weights.tensors import Weights


class Part(NamedTuple):
    """Some outputs of a projection."""

    matrices: list[Matrix]
    bias: torch.Tensor | None


def split(
    w: Weights, inputs: int, sizes: Sequence[int], repeats: int = 1, bias: bool = False, gates: int = 0
) -> list[Part]:
    """A part for each of `sizes`. The module's outputs are runs of those sizes, and that pattern `repeats`.

    Its last `gates` outputs each decide for a whole head, and so are never quantised at load.
    """
    period, outputs = sum(sizes), repeats * sum(sizes)
    matrices = w.weight.matrix_with_gates(outputs, inputs, gates)
    biases = w.bias.floats(outputs).view(repeats, period) if bias else None
    parts = []
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        runs = (range(stop - size, stop) for stop in range(end, outputs + 1, period))
        pieces = [piece for run in runs for piece in joined_rows(matrices, run)]
        parts.append(Part(pieces, None if biases is None else biases[:, end - size : end].flatten()))
    return parts


def whole(w: Weights, inputs: int, outputs: int, bias: bool = False) -> Part:
    """A module that is not fused, to be joined with parts of one that is."""
    return split(w, inputs, [outputs], bias=bias)[0]


def project(b: Builder, x: Operation, *parts: Part) -> Operation:
    """The parts' products with `x`, side by side. All have a bias, or none."""
    biases = [part.bias for part in parts if part.bias is not None]
    matrices = [matrix for part in parts for matrix in part.matrices]
    return b.multiply(x, *matrices, bias=torch.cat(biases) if biases else None)
