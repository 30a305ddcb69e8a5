"""What the integer formats share: weight = (code − zero point) × scale, with the inputs of a group in any order."""

from collections.abc import Callable

import torch

from foredraft.models.weights.formats.module import FactorOfRows, Module
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.quantized import INT8, WHOLE_ROW, Codebook, Quantized, take_columns
from foredraft.text.configs.quantization import Scheme

CodesOfRows = Callable[[range], torch.Tensor]  # uint8. Signed formats have half of their range added.


def integer_matrix(
    bits: int,
    shape: tuple[int, int],
    codes: CodesOfRows,
    scale: FactorOfRows,
    zero_points: CodesOfRows | None,
    sources: torch.Tensor | None,
) -> QuantizedMatrix:
    """The matrix of such codes.

    `zero_points` has one code for each scale. Without it, the zero point is the middle code.
    """
    common = _common_zero_point(zero_points, shape[0]) if zero_points else 2 ** (bits - 1)
    if common is not None and (bits == 4 or common == INT8.zero):  # Every level must fit a signed byte.
        codebook, zero_points = Codebook(bits, zero=common), None
    else:
        codebook = Codebook(4) if bits == 4 else INT8

    def read_rows(kept: range) -> Quantized:
        ordered, scales = codes(kept) if sources is None else take_columns(codes(kept), sources), scale(kept)
        if zero_points is None:
            return Quantized(codebook, ordered, (scales,), sources=sources)
        levels = (zero_points(kept) - codebook.zero).view(torch.int8)  # uint8 wraps round to the signed value.
        return Quantized(codebook, ordered, (scales,), (scales, scales._replace(values=levels)), sources)

    return QuantizedMatrix.of(read_rows, *shape)


def take_sources(module: Module, leaf: str, scheme: Scheme, inputs: int) -> torch.Tensor | None:
    """The inputs sorted by their groups, which the tensor `leaf` gives. None if they are in order already."""
    if leaf not in module and not scheme.needs_order:
        return None
    groups = module.take(leaf, [torch.int32, torch.int64], (inputs,)).long()
    in_order = torch.arange(inputs) // (scheme.group_size or WHOLE_ROW)
    if torch.equal(groups, in_order) or (groups == -1).all():  # compressed-tensors starts it at -1, for no order.
        return None
    groups, sources = groups.sort(stable=True)
    if not torch.equal(groups, in_order):
        raise module.error(leaf, f"does not put {scheme.group_size or inputs} inputs in each group")
    return sources


def _common_zero_point(zero_points: CodesOfRows, outputs: int) -> int | None:
    """The only zero point of a matrix, if it has only one. A few rows mostly show that it has not."""
    for rows in (range(min(outputs, 8)), range(outputs)):
        least, most = zero_points(rows).aminmax()
        if least != most:
            return None
    return int(least)
