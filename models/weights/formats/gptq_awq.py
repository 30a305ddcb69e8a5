"""GPTQ and AWQ. Both store `qweight`, `scales` and `qzeros` transposed, with a column for each output."""

from functools import partial

import torch

from foredraft.models.weights.formats.integers import integer_matrix, take_sources
from foredraft.models.weights.formats.module import FLOATS, FactorOfRows, Module, count_of, factor_of_rows
from foredraft.models.weights.formats.packed_codes import unpack_inputs, unpack_rows
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.quantized import WHOLE_ROW
from foredraft.text.configs.quantization import Layout, Scheme

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # The nibbles of a word hold its outputs 0, 2, 4, 6, 1, 3, 5, 7.
_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


def read_gptq(module: Module, scheme: Scheme) -> QuantizedMatrix:
    """Both of GPTQ's formats.

    A word of `qweight` holds neighbouring inputs, and one of `qzeros` neighbouring outputs.
    """
    words = module.take("qweight", [torch.int32]).T
    outputs, inputs = len(words), words.shape[1] * 32 // scheme.bits
    scale = _take_scales(module, scheme, outputs, inputs)
    zero_words = _take_zero_words(module, scheme, outputs, inputs)
    # The first format stores each zero point less one. GPTQModel subtracts from whole words, so that a zero point of 0
    # borrows from the next, and only adding to whole words undoes that.
    bias = _ONE_IN_EACH_CODE[scheme.bits] if scheme.layout is Layout.GPTQ else 0

    def codes(kept: range) -> torch.Tensor:
        return unpack_inputs(words[kept.start : kept.stop], scheme.bits, inputs)

    zero_points = partial(unpack_rows, zero_words, scheme.bits, added=bias)
    sources = take_sources(module, "g_idx", scheme, inputs)
    return integer_matrix(scheme.bits, (outputs, inputs), codes, scale, zero_points, sources)


def read_awq(module: Module, scheme: Scheme) -> QuantizedMatrix:
    """The GEMM layout, in which every word holds 8 outputs."""
    words = module.take("qweight", [torch.int32]).T
    outputs, inputs = 8 * len(words), words.shape[1]
    scale = _take_scales(module, scheme, outputs, inputs)
    zero_points = None
    if scheme.needs_zero_points or "qzeros" in module:
        zero_points = partial(unpack_rows, _take_zero_words(module, scheme, outputs, inputs), 4, places=_AWQ_PLACES)
    codes = partial(unpack_rows, words, 4, places=_AWQ_PLACES)
    return integer_matrix(4, (outputs, inputs), codes, scale, zero_points, sources=None)


def _take_scales(module: Module, scheme: Scheme, outputs: int, inputs: int) -> FactorOfRows:
    span = scheme.group_size or WHOLE_ROW
    return factor_of_rows(module.take("scales", FLOATS, (count_of(inputs, span), outputs)).T, span)


def _take_zero_words(module: Module, scheme: Scheme, outputs: int, inputs: int) -> torch.Tensor:
    shape = count_of(inputs, scheme.group_size or WHOLE_ROW), count_of(outputs * scheme.bits, 32)
    return module.take("qzeros", [torch.int32], shape).T
