"""The form that every quantised format is read into: its values, its cuts, and rounding at load."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from foredraft.models.weights import matrix as matrices
from foredraft.models.weights.matrix import FloatMatrix, joined_rows
from foredraft.models.weights.quantized import NO_SOURCE, WHOLE_ROW, Factor
from foredraft.models.weights.rounding import rounded, to_int4, to_int8
from support.quantized import FORMATS, matrix_of

INPUTS = 600  # Not a multiple of 32, and more than two of the largest span.
CUTS = [range(INPUTS), range(256, 512), range(128, 600), range(96, 301), range(48, 112), range(52, 397), range(7, 9)]


def weight_by_weight(whole):
    """The weights by their definition, with no groups."""

    def product(factors, column, start):
        for values, span, divides in factors:
            number = values.float()[:, column // span]
            start = start / number if divides else start * number
        return start

    sources = range(whole.codes.shape[1]) if whole.sources is None else whole.sources.tolist()
    levels, weights = whole.codebook.levels(whole.codes), {}
    for column, source in enumerate(sources):
        offset = product(whole.offsets, column, 1.0) if whole.offsets else 0
        weights[source] = levels[:, column] * product(whole.scales, column, whole.codebook.unit) - offset
    weights.pop(NO_SOURCE, None)
    return torch.stack([weights[source] for source in range(len(weights))], 1)


@pytest.mark.parametrize("name", FORMATS)
def test_dense_weights_are_scale_times_level_less_offset(name):
    matrix = FORMATS[name](3, 300)
    for part in (matrix, matrix.columns(range(52, 270))):
        assert torch.equal(part.dense(), weight_by_weight(part.read()))


def test_a_zero_point_is_taken_off_before_a_float32_scale_rounds():
    whole = FORMATS["GPTQ"](4, 256).read()
    scale, zero = Factor(torch.rand(4, 2, generator=torch.Generator().manual_seed(0)), 128), whole.offsets[1]
    expected = (whole.codes.view(4, 2, 128).float() - zero.values[..., None]) * scale.values[..., None]
    assert torch.equal(replace(whole, scales=(scale,), offsets=(scale, zero)).dense(), expected.flatten(1))


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_has_the_weights_of_that_slice(name):
    matrix = FORMATS[name](5, INPUTS)
    dense = matrix.dense()
    for kept in CUTS:
        expected, cut = dense[1:4, kept.start : kept.stop], matrix.columns(kept).rows(range(1, 4))
        assert cut.shape == expected.shape
        assert torch.equal(cut.dense(), expected)
        inner = range(1, len(kept) // 2 + 1)
        for again in (cut.columns(inner), cut.read().columns(inner)):
            assert torch.equal(again.dense(), expected[:, inner.start : inner.stop])
        for values, span, _ in (*cut.read().scales, *cut.read().offsets):
            assert span == 16 or span % 32 == 0
            assert values.shape == (3, -(-cut.read().codes.shape[1] // span))


@pytest.mark.parametrize(
    ("name", "kept", "spans"),
    [
        ("Q4_K", range(256, 600), [256, 32]),
        ("Q4_K", range(384, 600), [128, 32]),
        ("NVFP4", range(48, 100), [16, WHOLE_ROW]),
        ("W8A8", range(7, 100), [WHOLE_ROW]),
    ],
)
def test_a_cut_between_groups_keeps_the_order_and_the_widest_spans(name, kept, spans):
    matrix = FORMATS[name](2, INPUTS)
    cut = matrix.columns(kept).read()
    assert cut.sources is None
    assert [factor.span for factor in cut.scales] == spans
    assert [factor.values.dtype for factor in cut.scales] == [factor.values.dtype for factor in matrix.read().scales]


def test_a_group_that_is_cut_through_is_filled_up():
    cut = FORMATS["Q4_0"](2, 96).columns(range(30, 64)).read()
    assert cut.sources.tolist() == [0, 1, *[NO_SOURCE] * 30, *range(2, 34)]


def test_reordered_inputs_with_one_scale_for_the_row_can_be_cut():
    matrix = matrix_of(replace(FORMATS["W8A8"](2, 70).read(), sources=torch.arange(70).flip(0)))
    assert torch.equal(matrix.columns(range(3, 50)).dense(), matrix.dense()[:, 3:50])


def test_cutting_reads_nothing_and_then_only_its_own_rows():
    whole, asked = FORMATS["Q8_0"](20, 64), []
    matrix = replace(whole, read_rows=lambda kept: asked.append(kept) or whole.read_rows(kept))
    cut = matrix.rows(range(4, 30)).columns(range(32)).rows(range(2, 5))
    assert (cut.shape, asked) == ((3, 32), [])
    cut.dense()
    assert asked == [range(6, 9)]


def test_pieces_cover_a_matrix_and_are_copied_in_its_type(monkeypatch):
    monkeypatch.setattr(matrices, "_WEIGHTS_PER_PIECE", 200)
    matrix = FORMATS["Q5_1"](7, 64)
    assert [piece.outputs for _, piece in matrix.pieces()] == [3, 3, 1]
    copied = matrix.served_in(torch.bfloat16).copy_to(torch.device("cpu"))
    assert copied.dtype == torch.bfloat16
    assert torch.equal(copied, matrix.dense().bfloat16())


def test_matrices_are_equal_by_their_weights():
    matrix = FORMATS["Q4_0"](7, 64)
    assert matrix.equals(FloatMatrix(matrix.dense(), torch.float32))
    assert not matrix.equals(FORMATS["Q4_0"](7, 64, seed=1))


def test_rows_of_joined_matrices_keep_their_own_formats():
    parts = [FORMATS["Q6_K"](4, 64), FloatMatrix(torch.ones(3, 64), torch.float32), FORMATS["FP8_ROW"](5, 64)]
    stacked = torch.cat([part.dense() for part in parts])
    for kept in (range(2, 9), range(4, 7), range(8, 20)):
        assert torch.equal(torch.cat([p.dense() for p in joined_rows(parts, kept)]), stacked[kept.start : kept.stop])


def awkward_weights():
    weights = torch.randn(400, 128, generator=torch.Generator().manual_seed(0))
    weights[0] = 0
    weights[1] = torch.arange(128) % 32 - 15.5  # Halves, and a largest magnitude of either sign.
    weights[2] = weights[1].index_fill(0, torch.arange(0, 128, 32), 127)
    weights[3] = weights[1].index_fill(0, torch.arange(0, 128, 32), -16).trunc()
    weights[4] *= 1e-6  # Scales that are subnormal in float16.
    return weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rounding", "kind"), [(to_int8, "Q8_0"), (to_int4, "Q4_0")])
def test_rounding_gives_the_codes_and_scales_of_gguf(rounding, kind, dtype):
    weights, kind = awkward_weights().to(dtype), gguf.GGMLQuantizationType[kind]
    ours, packed = rounding(weights), gguf.quants.quantize(weights.float().numpy(), kind)
    scales, data = np.split(packed.reshape(400, 4, -1), [2], 2)
    codes = np.concatenate([data & 15, data >> 4], 2) if rounding is to_int4 else data ^ 128
    np.testing.assert_array_equal(ours.scales[0].values, scales.copy().view(np.float16)[..., 0])
    np.testing.assert_array_equal(ours.codes, codes.reshape(400, 128))
    assert torch.equal(weights, awkward_weights().to(dtype))
    np.testing.assert_array_equal(ours.dense(), gguf.quants.dequantize(packed, kind))


@pytest.mark.parametrize("rounding", [to_int8, to_int4])
def test_a_short_last_group_is_rounded_as_if_zeros_followed(rounding):
    weights = awkward_weights()[:8].index_fill(1, torch.arange(104, 128), 0)
    matrix = rounded(FloatMatrix(weights[:, :104], torch.float32), rounding)
    assert torch.equal(matrix.rows(range(2, 8)).dense(), rounding(weights).dense()[2:, :104])


@pytest.mark.parametrize("rounding", [to_int8, to_int4])
def test_weights_too_small_for_a_scale_become_zero(rounding):
    assert not rounding(torch.full((1, 32), 1e-40)).dense().any()
