"""compressed-tensors' integers: signed bytes as they are, or 4 or 8 bits packed into int32."""

from functools import partial

import torch

from foredraft.models.weights.formats.integers import CodesOfRows, integer_matrix, take_sources
from foredraft.models.weights.formats.module import FLOATS, Module, count_of
from foredraft.models.weights.formats.packed_codes import unpack_inputs, unpack_rows
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.text.configs.quantization import Scheme

_ZERO_POINT = "weight_zero_point"


def read_int8(module: Module, scheme: Scheme) -> QuantizedMatrix:
    """`int-quantized`, as in W8A8."""
    weight = module.take("weight", [torch.int8])
    return _matrix(module, scheme, lambda kept: _unsigned(weight[kept.start : kept.stop], 8), *weight.shape)


def read_packed(module: Module, scheme: Scheme) -> QuantizedMatrix:
    """`pack-quantized`, as in W4A16 and W8A16."""
    outputs, inputs = module.take("weight_shape", [torch.int64, torch.int32], (2,)).tolist()
    words = module.take("weight_packed", [torch.int32], (outputs, count_of(inputs * scheme.bits, 32)))

    def codes(kept: range) -> torch.Tensor:
        return unpack_inputs(words[kept.start : kept.stop], scheme.bits, inputs)

    return _matrix(module, scheme, codes, outputs, inputs)


def _matrix(module: Module, scheme: Scheme, codes: CodesOfRows, outputs: int, inputs: int) -> QuantizedMatrix:
    scale = module.take_factor("weight_scale", FLOATS, scheme, outputs, inputs)
    zero_points = None
    if scheme.needs_zero_points or _ZERO_POINT in module:  # Early versions saved the zeros of symmetric weights too.
        zero_points = _take_zero_points(module, scheme, outputs, inputs)
    sources = take_sources(module, "weight_g_idx", scheme, inputs)
    return integer_matrix(scheme.bits, (outputs, inputs), codes, scale, zero_points, sources)


def _take_zero_points(module: Module, scheme: Scheme, outputs: int, inputs: int) -> CodesOfRows:
    """The zero points, which are stored as signed bytes, or packed like the codes but along the rows."""
    if module.type_of(_ZERO_POINT) == torch.int8:
        signed = module.take_factor(_ZERO_POINT, [torch.int8], scheme, outputs, inputs)
        return lambda kept: _unsigned(signed(kept).values, scheme.bits)
    shape = count_of(outputs * scheme.bits, 32), count_of(inputs, scheme.group_size or inputs)
    return partial(unpack_rows, module.take(_ZERO_POINT, [torch.int32], shape), scheme.bits)


def _unsigned(signed: torch.Tensor, bits: int) -> torch.Tensor:
    return signed.view(torch.uint8) + 2 ** (bits - 1)
