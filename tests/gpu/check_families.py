"""Whole models with experts, recurrent layers or shared KV, against transformers."""

import numpy as np
import pytest
from gpu_shapes import random_model
from rig import DEVICE, NARROW, ON_CARD, sized

from foredraft.models import selfcheck
from foredraft.models.backends.choice import gpu_backend
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.families.registry import build_program
from foredraft.models.program.sharding import shard
from foredraft.models.reference import Reference, load_transformers_model
from foredraft.models.trial import try_checked
from foredraft.models.weights.tensors import Tensors
from support import tiny
from support.operations import TOKENS, at_once, in_pieces
from support.ranks import Echo

GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
FAMILIES = {"qwen3_5_moe_text": {}, "nemotron_h": {}, "gemma4_text": GEMMA_EXPERTS}
FAMILIES |= {"gpt_oss": {}, "lfm2_moe": {}} if ON_CARD else {}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_has_the_logits_of_transformers(family):
    model, tokens = tiny.model(family, **FAMILIES[family]), TOKENS if ON_CARD else TOKENS[:4]
    runner = GpuRunner(tiny.program(model), str(DEVICE))
    logits = at_once(runner, tokens)
    np.testing.assert_allclose(logits, tiny.logits(model, tokens), atol=5e-4)
    if ON_CARD:
        np.testing.assert_array_equal(in_pieces(runner, seed=0), logits)


REAL = [
    pytest.param("qwen3.5-2b", marks=pytest.mark.gib(12)),
    pytest.param("qwen3-30b-a3b", marks=pytest.mark.gib(10)),
    pytest.param("gpt-oss-20b", marks=pytest.mark.gib(16)),
    *(
        pytest.param(shape, marks=[pytest.mark.gib(18), pytest.mark.extra])
        for shape in ("qwen3.5-35b-a3b", "nemotron3-30b-a3b", "gemma4-26b-a4b")
    ),
]


@pytest.mark.skipif(not ON_CARD, reason="the interpreter would take hours")
@pytest.mark.parametrize("shape", REAL)
def test_the_checks_at_load_pass_on_real_shapes(shape):
    """They run every graph, and hold a row to its bits alone, beside another text, on a fork and after a replay."""
    model = random_model(shape, DEVICE, NARROW).cpu()
    tensors = Tensors(shape, model.state_dict(), NARROW)
    program = build_program(model.config, tensors)
    probe = selfcheck.probe_tokens(program.shape.vocab_size, selfcheck.probe_length(program.shape, DEVICE.type))
    stock = load_transformers_model(None, model.config, tensors, program.shape.context_length, narrowing=0)
    reference = Reference.of(stock, probe, NARROW, DEVICE.type, rounds=True)
    runner = try_checked(gpu_backend(str(DEVICE)), program, len(probe), reference, None)
    assert isinstance(runner, GpuRunner), runner
    assert runner.warning is None


@pytest.mark.parametrize("family", sized(["qwen3_next"], ["gpt_oss", "nemotron_h"]))
def test_a_rank_agrees_with_torch(family):
    program = shard("", tiny.program(tiny.model(family)), 1, 2)
    runners = GpuRunner(program, str(DEVICE), Echo(2)), TorchRunner(program, group=Echo(2))
    np.testing.assert_allclose(*(at_once(runner, TOKENS[:3]) for runner in runners), atol=5e-4)
