"""What a runner must get right whatever its model: the weights' types, forks, and what lies in its memory."""

import numpy as np
import pytest
import torch

from foredraft.decoding.batch import Segment, whole_text
from foredraft.models.backends.cpu.packing import Arithmetic
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.runner import forward
from support import tiny
from support.operations import TOKENS, at_once, in_pieces

ODD_SIZES = {"hidden_size": 36, "head_dim": 6, "intermediate_size": 51, "vocab_size": 333}
BIASED_AND_TIED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("overrides", [{}, BIASED_AND_TIED | ODD_SIZES], ids=["plain", "biased, tied and odd"])
def test_16_bit_weights_are_computed_with_in_float32_and_alike_in_any_batch(overrides, dtype):
    model = tiny.model(**overrides)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    program = tiny.program(model)
    whole = at_once(CpuRunner(program, threads=1))
    np.testing.assert_allclose(whole, tiny.logits(model.float(), TOKENS), atol=5e-5)
    np.testing.assert_array_equal(in_pieces(CpuRunner(program, threads=3), seed=0), whole)


@pytest.mark.parametrize(("family", "overrides"), [("llama", {}), ("llama", ODD_SIZES), ("gpt2", {})])
def test_the_quantised_path_stays_close(family, overrides):
    model = tiny.model(family, **overrides)
    expected = tiny.logits(model, TOKENS)
    error = at_once(CpuRunner(tiny.program(model), 2, Arithmetic.INT8)) - expected
    assert 0 < error.std() < 0.04 * expected.std()


@pytest.mark.parametrize("make", [lambda program: CpuRunner(program, 2), TorchRunner], ids=["kernels", "torch"])
def test_a_fork_sees_what_the_same_pass_wrote_before_it(make):
    runner = make(tiny.program(tiny.model()))
    expected = at_once(runner)
    forward(runner, [Segment(TOKENS[:18], 0, [3, 4], 0)])
    logits = forward(runner, [Segment([*TOKENS[18:20], 5, 6], 18, [3, 4], 1), Segment([TOKENS[20]], 20, [3, 0], 1, 4)])
    np.testing.assert_allclose(logits[1], expected[20], rtol=0, atol=2e-4 if runner.kernels == "torch" else 0)


def test_what_another_request_left_in_a_page_cannot_leak():
    runner = CpuRunner(tiny.program(tiny.model()), threads=1)
    clean = at_once(runner)
    runner._cache.kv.fill(np.nan)
    runner._cache.sliding_kv.fill(np.nan)
    np.testing.assert_array_equal(forward(runner, [Segment(TOKENS[:19], 0, [3, 1], 19)]), clean[:19])


def test_a_request_that_overflows_leaves_nothing_in_the_padding_of_a_row():
    model, poisoned = tiny.model(**ODD_SIZES), 300
    model.model.embed_tokens.weight.data[poisoned] = torch.nan
    runner = CpuRunner(tiny.program(model), threads=1)
    clean = at_once(runner)
    assert np.isnan(at_once(runner, [poisoned] * 20)).all() and np.isfinite(clean).all()
    np.testing.assert_array_equal(at_once(runner), clean)


@pytest.mark.parametrize(
    "segment", [Segment([1] * 17, 0, [0], 1), Segment([1], 0, [9], 1), Segment([1], tiny.CONTEXT, [0] * 40, 1)]
)
def test_a_segment_out_of_bounds_never_reaches_the_kernels(segment):
    with pytest.raises(ValueError, match="segment"):
        forward(CpuRunner(tiny.program(tiny.model()), threads=1), [segment])


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "lfm2_moe", "gpt_oss"])
def test_a_request_that_overflows_leaves_nothing_in_the_experts_or_the_recurrent_state(family):
    odd = {"hidden_size": 36, "intermediate_size": 51, "moe_intermediate_size": 21, "tie_word_embeddings": False}
    model, poisoned = tiny.model(family, **odd), 300
    model.get_input_embeddings().weight.data[poisoned] = torch.nan
    runner = CpuRunner(tiny.program(model), threads=1)
    clean = at_once(runner)
    assert np.isnan(forward(runner, [whole_text([poisoned] * len(TOKENS), 1)])).all() and np.isfinite(clean).all()
    np.testing.assert_array_equal(forward(runner, [whole_text(TOKENS, len(TOKENS))]), clean)
