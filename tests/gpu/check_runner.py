"""Whole passes: agreement with transformers, invariance, graphs, and taps."""

import fake_graphs
import numpy as np
import pytest
import torch
from gpu_shapes import random_model
from rig import DEVICE, NARROW, ON_CARD, sized

from foredraft.decoding.batch import Segment, pages_for
from foredraft.models import selfcheck
from foredraft.models.backends.gpu import runner as runner_module
from foredraft.models.backends.gpu.layout import BUCKETS, pieces
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.loading import choose_runner
from foredraft.models.runner import Draw
from support import tiny

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
GROUPED = SMALL | {"num_key_value_heads": 1, "intermediate_size": 40}
LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7}
FAMILIES = {
    "llama": GROUPED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 6},
    "gemma3_text": GROUPED | LAYERS | {"final_logit_softcapping": 5.0},
    "gpt2": SMALL,
}
TOKENS = list(range(7, 27))


@pytest.mark.parametrize(("family", "vendor"), [*((family, False) for family in FAMILIES), ("llama", True)])
def test_logits_and_features_match_transformers(family, vendor, monkeypatch):
    monkeypatch.setattr(runner_module, "pieces", lambda segments: pieces(segments, 16))  # A pass that overflows.
    model = tiny.model(family, **FAMILIES[family]).requires_grad_(False)
    expected = model(torch.tensor([TOKENS]), output_hidden_states=True)
    layers = range(model.config.num_hidden_layers)[::-1]
    weight = torch.randn(5, 32 * len(layers), generator=torch.Generator().manual_seed(0))
    runner = GpuRunner(model, str(DEVICE), vendor=vendor)
    runner.tap(layers, weight)
    runner.reserve(2)
    np.testing.assert_allclose(runner.forward([Segment(TOKENS, 0, [1, 0], 6)]), expected.logits[0, -6:], atol=5e-4)
    features = torch.cat([expected.hidden_states[layer + 1][0] for layer in layers], 1) @ weight.T
    np.testing.assert_allclose(runner.features, features, atol=2e-3)


@pytest.mark.parametrize("kernels", sized(["invariant"], ["vendor"]))
@pytest.mark.parametrize("shape", sized(["tiny"], ["qwen2-7b", "llama-8b", "gemma3-12b", "qwen3-32b", "llama-70b"]))
def test_the_checks_at_load_pass(shape, kernels):
    model = random_model(shape, DEVICE, NARROW, num_hidden_layers=2 if ON_CARD else 1).cpu()
    runner, invariant, problem = choose_runner(model, DEVICE.type, kernels=kernels)
    assert (type(runner), invariant, problem) == (GpuRunner, kernels == "invariant", None)


@pytest.mark.parametrize("shape", sized(["tiny"], ["llama-8b"]))
def test_a_replay_equals_an_eager_pass_whatever_ran_before_and_wherever_the_cache_is(shape, monkeypatch):
    model = random_model(shape, DEVICE, NARROW, num_hidden_layers=1)
    sizes = [rows - 1 for rows in (BUCKETS if ON_CARD else BUCKETS[:2]) if rows <= model.config.max_position_embeddings]
    expected = selfcheck.probe_logits(GpuRunner(model, str(DEVICE), use_graphs=False), sizes[-1])
    tokens = selfcheck.probe_tokens(model.config.vocab_size, sizes[-1])
    runner = GpuRunner(model, str(DEVICE))
    if not ON_CARD:
        fake_graphs.install(runner, monkeypatch, BUCKETS[:2])
    for pages, order in ((40, sizes), (4000, sizes[::-1])):
        runner.reserve(pages)
        for rows in order:
            segment = Segment(tokens[:rows], 0, range(pages - pages_for(rows), pages), rows)
            np.testing.assert_array_equal(runner.forward([segment]), expected[:rows])
    # Passes that nobody waits for must not overwrite each other's tables.
    for position in range(2):
        runner.follow([Segment([tokens[position]], position, [0], 0)])
    leaders, row = runner.rank([Segment(tokens[2:4], 2, [0], 2)], [Draw(0, 0, 0, 1, 0), None])
    assert leaders.tokens[0] == expected[2].argmax() and np.array_equal(row, expected[3])
    assert ON_CARD or fake_graphs.Graph.replays == 4 * 2 + 2 + 3


def test_a_step_waits_once_and_fetches_only_the_rows_without_a_draw(monkeypatch):
    runner, waits = GpuRunner(random_model("tiny", DEVICE, NARROW), str(DEVICE)), []
    logits = selfcheck.probe_logits(runner, 2)
    monkeypatch.setattr(runner, "_wait", lambda wait=runner._wait: waits.append(wait()))
    segment = Segment(selfcheck.probe_tokens(runner.shape.vocab_size, 2), 0, [0], 2)
    leaders, row = runner.rank([segment], [Draw(0, 0, 0, 1, 0), None])
    assert (len(waits), leaders.tokens[0]) == (1, logits[0].argmax())
    np.testing.assert_array_equal(row, logits[1])


@pytest.mark.parametrize(
    "segment",
    [Segment([1] * 17, 0, [0], 1), Segment([1], 0, [9], 1), Segment([1], 1, [0], 1, 9), Segment([320], 0, [0], 1)],
)
def test_a_segment_out_of_bounds_never_reaches_the_kernels(segment):
    runner = GpuRunner(random_model("tiny", DEVICE, NARROW), str(DEVICE), use_graphs=False)
    runner.reserve(1)
    with pytest.raises(ValueError, match="segment"):
        runner.forward([segment])
