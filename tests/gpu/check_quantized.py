"""Packed weights: every format against `Matrix.dense`, and each row alone against the same row in a batch."""

import fake_graphs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu_formats import quantized_program
from gpu_shapes import random_model
from rig import DEVICE, NARROW, ON_CARD, assert_close, draw, noise, sized

from foredraft.models import selfcheck
from foredraft.models.backends.activations import Activation
from foredraft.models.backends.gpu import placement
from foredraft.models.backends.gpu.embedding import look_up
from foredraft.models.backends.gpu.linear import LinearWeights, count_parts, linear_parts
from foredraft.models.backends.gpu.placement import Placement
from foredraft.models.backends.gpu.rowwise import add_up
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.loading import load_target
from foredraft.models.program.operations import Linear
from foredraft.models.program.sharding import shard
from foredraft.models.weights.quantized import FACTOR_TYPES, INT4, Factor, Quantized
from support import tiny
from support.quantized import FORMATS, matrix_of
from support.ranks import Echo

SLICES = [slice(3, 4), slice(7, 30), slice(20, 70)]  # With all 70 rows, every height of tile.
BITS_IN_A_FILE = {
    "Q8_0": 8.5, "Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6, "Q4_K": 4.5, "Q5_K": 5.5, "Q6_K": 6.5625,
    "IQ4_XS": 4.25, "GPTQ": 4.15625, "FP8_BLOCK": 8, "MXFP4": 4.25, "NVFP4": 4.5,
}  # fmt: skip


def assert_unpacks_exactly(matrix):
    (table,) = Placement(DEVICE).stacks([matrix])
    backwards = torch.arange(matrix.outputs, device=DEVICE).flip(0)
    assert torch.equal(look_up(table, backwards, matrix.inputs).cpu(), matrix.dense().flip(0).float())


def product(x, layer):
    return add_up(linear_parts(x, layer))


def exact_product(x, matrices, bias):
    return F.linear(x.double(), torch.cat([matrix.dense() for matrix in matrices]).to(DEVICE).double(), bias.double())


@pytest.mark.parametrize("name", FORMATS)
def test_a_packed_table_has_the_bits_of_the_dense_one(name):
    assert_unpacks_exactly(draw(name, 13, 301, torch.float32))


@pytest.mark.parametrize("name", ["Q5_K", "Q6_K", "GPTQ_ORDERED"])
@pytest.mark.parametrize("kept", [range(96, 290), range(7, 107)], ids=["between groups", "through groups"])
def test_a_ranks_columns_have_them_too(name, kept):
    assert_unpacks_exactly(draw(name, 5, 301).columns(kept))


@pytest.mark.parametrize("dtype", FACTOR_TYPES, ids=str)
def test_a_scale_of_any_type_and_span_is_read_exactly_at_its_extremes(dtype):
    values = torch.arange(256).to(torch.uint8).repeat_interleave(dtype.itemsize).view(dtype)
    values = torch.where(values.float().abs() < 1e37, values.float(), 1).to(dtype).view(16, 16)
    codes = draw("Q4_0", 16, 768).read().codes
    for span in (96, 384):
        assert_unpacks_exactly(matrix_of(Quantized(INT4, codes, (Factor(values[:, :: span // 48], span),))))


@pytest.mark.parametrize("inputs", [768, 4096])
def test_the_card_holds_little_more_than_the_file(inputs):
    for name, bits in BITS_IN_A_FILE.items():
        (stack,) = Placement(DEVICE).stacks([draw(name, 2, inputs)])
        assert stack.values.nbytes * 8 <= (1.04 if inputs == 4096 else 1.15) * bits * 2 * inputs, name


@pytest.mark.parametrize(
    ("name", "outputs", "inputs", "dtype"),
    sized(
        [*((name, 37, 515, NARROW) for name in FORMATS), ("Q5_K", 37, 515, torch.float32)],
        [("Q4_K", 4096, 14336, NARROW), ("Q6_K", 4096, 4096, torch.float16), ("FP8_BLOCK", 4096, 4096, NARROW)],
    ),
    ids=str,
)
def test_linear(name, outputs, inputs, dtype):
    assert count_parts(outputs, inputs) > 1
    matrix = draw(name, outputs, inputs, dtype)
    in_every_tile = ON_CARD or (name == "Q5_K" and dtype == NARROW)  # The interpreter has no layouts that could differ.
    x, bias = noise(70 if in_every_tile else 3, inputs, dtype=dtype), noise(outputs, dtype=dtype)
    layer = LinearWeights(Placement(DEVICE).stacks([matrix]), bias)
    whole = product(x, layer)
    assert_close(whole, exact_product(x, [matrix], bias))
    if in_every_tile:
        assert all(torch.equal(product(x[rows].clone(), layer), whole[rows]) for rows in SLICES)


@pytest.mark.parametrize("activation", [None, Activation.of("silu")], ids=["plain", "silu"])
def test_each_matrix_of_a_product_may_have_its_own_format_and_order_of_inputs(activation):
    kinds = [("Q4_K", 40), ("Q4_K", 30), ("float", 1), ("GPTQ_ORDERED", 5), ("GPTQ_ORDERED", 9)]
    matrices = [draw(name, outputs, 100, seed=outputs) for name, outputs in kinds]
    x, bias = noise(20, 100, dtype=NARROW), noise(85, dtype=NARROW)
    layer = LinearWeights(Placement(DEVICE).stacks(matrices), bias, activation)
    assert [stack.outputs for stack in layer.stacks] == [70, 1, 5, 9]
    whole, expected = product(x, layer), exact_product(x, matrices, bias)
    assert_close(whole, F.silu(expected) if activation else expected, NARROW if activation else torch.float32)
    assert torch.equal(product(x[3:4].clone(), layer), whole[3:4])


def test_gates_and_units_go_to_their_rows_in_pieces(monkeypatch):
    monkeypatch.setattr("foredraft.models.weights.matrix._WEIGHTS_PER_PIECE", 4 * 64)
    both = draw("Q5_0", 22, 64)
    pairs = Placement(DEVICE).interleaved([both.rows(range(7)), both.rows(range(7, 22))])
    found = look_up(pairs, torch.arange(22, device=DEVICE), 64).cpu()
    assert torch.equal(torch.cat([found[0::2], found[1::2]]), both.dense().float())


def program_in(mix, shape="tiny", **changes):
    if shape == "tiny":
        return quantized_program(tiny.model(num_hidden_layers=1, mlp_bias=True, **changes).to(NARROW), mix)
    return quantized_program(random_model(shape, DEVICE, NARROW, num_hidden_layers=1, **changes).cpu(), mix)


def assert_agree(logits, expected):
    assert np.abs(logits - expected).mean() < 4 * torch.finfo(NARROW).eps * expected.std()


@pytest.mark.parametrize(
    ("mix", "shape"),
    sized([("UNLIKE_GATES", "tiny")], [pytest.param("Q4_K_M", "llama-8b", marks=pytest.mark.gib(10))]),
)
def test_a_recorded_pass_agrees_with_torch_and_does_not_depend_on_the_batch(mix, shape, monkeypatch):
    program = program_in(mix, shape)
    runner = GpuRunner(program, str(DEVICE))
    if not ON_CARD:
        fake_graphs.install(runner, monkeypatch, (4,))
    logits = selfcheck.probe_logits(runner, 300 if ON_CARD else 4)
    assert runner.warning is None and (ON_CARD or fake_graphs.Graph.replays)
    assert_agree(logits, selfcheck.probe_logits(TorchRunner(program, str(DEVICE)), len(logits)))
    for rows in sized([1], [20, 40]):
        np.testing.assert_array_equal(selfcheck.probe_logits(runner, rows), logits[:rows])


@pytest.mark.parametrize("mix", ["Q4_K_M", "GPTQ_ORDERED"])
def test_the_last_rank_agrees_with_torch_though_its_groups_are_cut_and_its_head_is_padded(mix):
    program = shard("", program_in(mix, vocab_size=101), 2, 3)
    runners = GpuRunner(program, str(DEVICE), Echo(3)), TorchRunner(program, group=Echo(3))
    assert_agree(*(selfcheck.probe_logits(runner, 3) for runner in runners))


@pytest.mark.parametrize("vendor", [False, True], ids=["packed", "vendor"])
def test_every_matrix_is_placed_once_and_a_tied_table_too(vendor, monkeypatch):
    program, placed = program_in("Q4_0", tie_word_embeddings=True), []
    monkeypatch.setattr(placement, "_fill", lambda rows, *_: placed.append(rows))
    GpuRunner(program, str(DEVICE), vendor=vendor)
    assert sum(map(len, placed)) == sum(op.width for op in program.operations if isinstance(op, Linear))
    assert {rows.dtype for rows in placed} == {NARROW if vendor else torch.int32}


def test_the_vendors_products_take_mixed_formats():
    program = program_in("UNLIKE_GATES")
    runners = GpuRunner(program, str(DEVICE), vendor=True), TorchRunner(program)
    assert_agree(*(selfcheck.probe_logits(runner, 3) for runner in runners))


@pytest.mark.parametrize("quantization", sized(["int4"], ["int8"]))
def test_a_target_that_is_rounded_at_load_passes_the_checks_on_packed_weights(quantization, tmp_path, monkeypatch):
    placed, fill = [], placement._fill
    monkeypatch.setattr(placement, "_fill", lambda rows, *more: (placed.append(rows.dtype), fill(rows, *more)))
    folder = tiny.save(random_model("tiny", "cpu", NARROW, tie_word_embeddings=True), tmp_path)
    target = load_target(folder, DEVICE.type, quantization=quantization, allow_fallback=False)
    assert (target.runner.kernels, target.invariant, target.warning) == ("triton", True, None)
    assert set(placed) == {torch.int32}
