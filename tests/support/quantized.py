"""Random matrices in every quantised format: `FORMATS[name](outputs, inputs, seed=0)`, for any shape.

Every code occurs where the matrix has room for it, except e4m3's NaNs. Weights are about inputs**-0.5 in size.
"""

import functools
from dataclasses import replace

import torch

from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.quantized import E2M1, E4M3, INT4, INT8, WHOLE_ROW, Codebook, Factor, Quantized

IQ4 = Codebook(4, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


class _Dice:
    """Draws the parts of one matrix."""

    def __init__(self, outputs, inputs, seed):
        self.outputs, self.inputs = outputs, inputs
        self.generator = torch.Generator().manual_seed(seed)

    def codes(self, codebook):
        legal = _legal_codes(codebook)
        order = torch.randperm(self.outputs * self.inputs, generator=self.generator)
        return legal[order % len(legal)].view(self.outputs, self.inputs)

    def step(self, codebook):
        """The scale that gives the weights their size."""
        return self.inputs**-0.5 / (float(codebook.levels(_legal_codes(codebook)).std()) * codebook.unit)

    def floats(self, size, span, dtype=torch.float16, *, signed=False):
        values = size * (0.5 + torch.rand(self._shape(span), generator=self.generator))
        if signed:
            values *= self.integers(0, 1, span).values * 2 - 1
        return Factor(values.to(dtype), span)

    def integers(self, least, most, span):
        values = torch.randint(least, most + 1, self._shape(span), generator=self.generator)
        return Factor(values.to(torch.int8), span)

    def _shape(self, span):
        return self.outputs, -(-self.inputs // span)


def _legal_codes(codebook):
    codes = torch.arange(2**codebook.bits).to(torch.uint8)
    return codes[codebook.levels(codes).isfinite()]


def _scaled(dice, codebook, span, dtype=torch.float16, signed=False):
    return Quantized(codebook, dice.codes(codebook), (dice.floats(dice.step(codebook), span, dtype, signed=signed),))


def _with_minimum(dice, bits):
    codebook = Codebook(bits)
    offsets = dice.floats(dice.step(codebook) * 2 ** (bits - 1), 32)
    return replace(_scaled(dice, codebook, 32), offsets=(offsets,))


def _k_with_minimum(dice, bits):
    codebook = Codebook(bits)
    step = dice.step(codebook) / 48
    scales = dice.floats(step, 256), dice.integers(0, 63, 32)
    offsets = dice.floats(step * 2 ** (bits - 1), 256), dice.integers(0, 63, 32)
    return Quantized(codebook, dice.codes(codebook), scales, offsets)


def _k_symmetric(dice, codebook, span, limit):
    scales = dice.floats(dice.step(codebook) * 1.7 / limit, 256, signed=True), dice.integers(-limit, limit - 1, span)
    return Quantized(codebook, dice.codes(codebook), scales)


def _with_zero_points(dice, codebook, least, most):
    symmetric = _scaled(dice, codebook, 128)
    return replace(symmetric, offsets=(*symmetric.scales, dice.integers(least, most, 128)))


def _activation_ordered(dice):
    sources = torch.randperm(dice.inputs, generator=dice.generator)
    return replace(_with_zero_points(dice, Codebook(4), 5, 10), sources=sources)


def _nvfp4(dice):
    whole_row = dice.floats(64 / dice.step(E2M1), WHOLE_ROW, torch.float32)._replace(divides=True)
    return Quantized(E2M1, dice.codes(E2M1), (dice.floats(64, 16, torch.float8_e4m3fn), whole_row))


def matrix_of(whole: Quantized) -> QuantizedMatrix:
    """The matrix that reads its rows from `whole`."""

    def read_rows(kept):
        rows = slice(kept.start, kept.stop)

        def cut(factors):
            return tuple(factor._replace(values=factor.values[rows]) for factor in factors)

        return replace(whole, codes=whole.codes[rows], scales=cut(whole.scales), offsets=cut(whole.offsets))

    inputs = whole.codes.shape[1] if whole.sources is None else int(whole.sources.max()) + 1
    return QuantizedMatrix.of(read_rows, len(whole.codes), inputs)


def _random_matrix(draw, outputs, inputs, seed=0):
    return matrix_of(draw(_Dice(outputs, inputs, seed)))


_DRAWS = {
    "Q8_0": lambda dice: _scaled(dice, INT8, 32),
    "Q4_0": lambda dice: _scaled(dice, INT4, 32, signed=True),
    "Q4_1": lambda dice: _with_minimum(dice, 4),
    "Q5_0": lambda dice: _scaled(dice, Codebook(5, zero=16), 32, signed=True),
    "Q5_1": lambda dice: _with_minimum(dice, 5),
    "Q4_K": lambda dice: _k_with_minimum(dice, 4),
    "Q5_K": lambda dice: _k_with_minimum(dice, 5),
    "Q6_K": lambda dice: _k_symmetric(dice, Codebook(6, zero=32), 16, 128),
    "IQ4_NL": lambda dice: _scaled(dice, IQ4, 32, signed=True),
    "IQ4_XS": lambda dice: _k_symmetric(dice, IQ4, 32, 32),
    "GPTQ": lambda dice: _with_zero_points(dice, Codebook(4), 5, 10),  # AWQ reads to the same.
    "GPTQ_ORDERED": _activation_ordered,
    "W4A16": lambda dice: _scaled(dice, INT4, 128, torch.bfloat16),
    "W8A8": lambda dice: _scaled(dice, INT8, WHOLE_ROW, torch.bfloat16),
    "INT8_OFFSETS": lambda dice: _with_zero_points(dice, INT8, -20, 20),
    "FP8_BLOCK": lambda dice: _scaled(dice, E4M3, 128, torch.float32),
    "FP8_ROW": lambda dice: _scaled(dice, E4M3, WHOLE_ROW, torch.float32),
    "MXFP4": lambda dice: _scaled(dice, E2M1, 32, torch.float8_e8m0fnu),
    "NVFP4": _nvfp4,
}
FORMATS = {name: functools.partial(_random_matrix, draw) for name, draw in _DRAWS.items()}
