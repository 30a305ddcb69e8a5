"""Whole passes: agreement with transformers, invariance, graphs, and taps."""

import fake_graphs
import numpy as np
import pytest
import torch
from gpu_shapes import program_of, random_model
from rig import DEVICE, NARROW, ON_CARD, sized

from foredraft.decoding.batch import Segment, SlidingPages, pages_for
from foredraft.models import selfcheck
from foredraft.models.backends.choice import target_backends
from foredraft.models.backends.gpu import attention
from foredraft.models.backends.gpu import runner as runner_module
from foredraft.models.backends.gpu.layout import BUCKETS, pieces
from foredraft.models.backends.gpu.linear import linear_parts
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.backends.gpu.stages import Stages
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.program.sharding import shard
from foredraft.models.program.taps import Taps, tap
from foredraft.models.reference import Reference
from foredraft.models.runner import Batch, RowSampling, forward
from foredraft.models.trial import try_checked
from foredraft.models.weights.matrix import FloatMatrix
from support import tiny
from support.ranks import Echo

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
    taps = Taps(tuple(layers), FloatMatrix(weight, torch.float32), epsilon=1e-6)
    runner = GpuRunner(tap(tiny.program(model), taps), str(DEVICE), vendor=vendor)
    runner.reserve(2)
    result = runner.run(Batch([Segment(TOKENS, 0, [1, 0], 6)]))
    np.testing.assert_allclose(result.outputs, expected.logits[0, -6:], atol=5e-4)
    features = torch.cat([expected.hidden_states[layer + 1][0] for layer in layers], 1) @ weight.T
    np.testing.assert_allclose(result.features, torch.rms_norm(features, [5], eps=1e-6), atol=5e-4)


def test_a_window_can_be_narrowed_and_restored():
    wide, narrow = (tiny.model("mistral", **GROUPED, sliding_window=window) for window in (12, 5))
    runner = GpuRunner(tiny.program(wide), str(DEVICE))
    runner.reserve(2)
    for by, model in ((7, narrow), (0, wide)):
        runner.narrow_windows(by)
        logits = runner.run(Batch([Segment(TOKENS, 0, [1, 0], 1)])).outputs
        np.testing.assert_allclose(logits, tiny.logits(model, TOKENS)[-1:], atol=5e-4)


def test_sliding_layers_may_have_few_pages_of_their_own():
    model = tiny.model("gemma3_text", **FAMILIES["gemma3_text"])
    runner = GpuRunner(tiny.program(model), str(DEVICE), use_graphs=False)
    runner.reserve(9, sliding_pages=3)
    trunk = Segment(TOKENS[:19], 0, [8, 7], 0, sliding=SlidingPages([2, 0]))
    forward(runner, [trunk])
    branch = Segment(TOKENS[19:], 19, [8, 6], 1, fork=7, sliding=SlidingPages([2, 1], fork=0))
    np.testing.assert_allclose(forward(runner, [branch]), tiny.logits(model, TOKENS)[-1:], atol=5e-4)


def real(shape, *more, gib, marks=()):
    """A case with two layers of a real model. The card holds their weights about three times, and the logits."""
    return pytest.param(shape, *more, marks=[pytest.mark.gib(gib), *marks])


ESSENTIAL, EXTRA = [pytest.mark.essential], [pytest.mark.extra]
LOADS = [
    real("llama-8b", "invariant", gib=12, marks=ESSENTIAL),
    # The stages after the checks run these shapes, and so find their kernels compiled.
    real("qwen3-0.6b", "invariant", gib=6, marks=ESSENTIAL),
    real("qwen3-8b", "invariant", gib=13),
    real("llama-1b", "invariant", gib=6),
    real("llama-8b", "vendor", gib=12),
    real("gemma3-12b", "invariant", gib=19, marks=EXTRA),
    real("llama-70b", "invariant", gib=25, marks=EXTRA),
    real("qwen2-7b", "invariant", gib=13, marks=EXTRA),
    real("qwen3-32b", "invariant", gib=18, marks=EXTRA),
    real("gemma3-12b", "vendor", gib=19, marks=EXTRA),
]


@pytest.mark.parametrize(("shape", "kernels"), sized([("tiny", "invariant")], LOADS))
def test_the_checks_at_load_pass(shape, kernels):
    model = random_model(shape, DEVICE, NARROW, num_hidden_layers=2 if ON_CARD else 1).cpu()
    program, (backend, _) = program_of(model), target_backends(DEVICE.type, kernels, NARROW, threads=1)
    probe = selfcheck.probe_tokens(program.shape.vocab_size, selfcheck.probe_length(program.shape, DEVICE.type))
    reference = Reference.of(model, probe, NARROW, DEVICE.type, rounds=True)
    runner = try_checked(backend, program, len(probe), reference, None)
    assert isinstance(runner, GpuRunner), runner
    assert (backend.invariant, runner.warning) == (kernels == "invariant", None)


def launches_in_a_layer(monkeypatch, family, dtype=torch.float32, group=None):
    launched, kernel = [], type(attention._attend)
    monkeypatch.setattr(kernel, "run", lambda *_, **__: launched.append(1))

    def count(layers):
        program = tiny.program(tiny.model(family, num_hidden_layers=layers).to(dtype))
        stages = Stages(shard("", program, 0, group.size) if group else program, DEVICE, linear_parts, group)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            stages.run_layers(4)
        names = ("aten::add", "aten::add_", "aten::mul", "aten::copy_", "aten::stack")
        in_torch = [event for event in profile.events() if event.name in names and not event.cpu_parent]
        return len(in_torch) + sum(launched.pop() for _ in launched.copy())

    return count(3) - count(2)  # Forks are copied once for each kind of layer, and two layers have every kind.


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_a_layer_is_nine_launches(family, monkeypatch):
    assert launches_in_a_layer(monkeypatch, family) == 9


def test_a_layer_with_experts_is_twelve_launches(monkeypatch):
    assert launches_in_a_layer(monkeypatch, "qwen3_moe", NARROW) == 12


@pytest.mark.parametrize(
    ("dtype", "sent", "launches"), [(torch.bfloat16, torch.bfloat16, 2), (torch.float16, torch.float32, 1)], ids=str
)
def test_a_sum_over_any_number_of_ranks_is_at_most_one_rounding_and_one_exchange(dtype, sent, launches, monkeypatch):
    group = Echo(4)
    assert launches_in_a_layer(monkeypatch, "llama", dtype, group) == 9 + 2 * launches
    assert set(group.sent) == {sent}


def test_sums_that_travel_in_bfloat16_agree_with_torch_and_do_not_depend_on_the_batch():
    # The interpreter truncates to bfloat16, and so is a little further off than a card.
    program = shard("", tiny.program(tiny.model(num_hidden_layers=1).bfloat16()), 0, 3)
    runner = GpuRunner(program, str(DEVICE), Echo(3))
    logits, expected = (selfcheck.probe_logits(each, 5) for each in (runner, TorchRunner(program, group=Echo(3))))
    assert np.abs(logits - expected).mean() < 0.03 * expected.std()
    np.testing.assert_array_equal(selfcheck.probe_logits(runner, 2), logits[:2])


@pytest.mark.essential
@pytest.mark.parametrize("shape", sized(["tiny"], [real("llama-8b", gib=10)]))
def test_a_replay_equals_an_eager_pass_whatever_ran_before_and_wherever_the_cache_is(shape, monkeypatch):
    model = random_model(shape, DEVICE, NARROW, num_hidden_layers=1)
    sizes = [rows - 1 for rows in (BUCKETS if ON_CARD else BUCKETS[:2]) if rows <= model.config.max_position_embeddings]
    expected = selfcheck.probe_logits(GpuRunner(program_of(model), str(DEVICE), use_graphs=False), sizes[-1])
    tokens = selfcheck.probe_tokens(model.config.vocab_size, sizes[-1])
    runner = GpuRunner(program_of(model), str(DEVICE))
    if not ON_CARD:
        fake_graphs.install(runner, monkeypatch, BUCKETS[:2])
    for pages, order in ((40, sizes), (4000, sizes[::-1])):
        runner.reserve(pages)
        for rows in order:
            segment = Segment(tokens[:rows], 0, range(pages - pages_for(rows), pages), rows)
            np.testing.assert_array_equal(forward(runner, [segment]), expected[:rows])
    # Passes that nobody waits for must not overwrite each other's tables.
    for position in range(2):
        runner.run(Batch([Segment([tokens[position]], position, [0], 0)], discard=True))
    top, row = runner.run(Batch([Segment(tokens[2:4], 2, [0], 2)], [RowSampling(0, 0, 0, 1, 0), None])).outputs
    assert top.tokens[0] == expected[2].argmax() and np.array_equal(row, expected[3])
    assert ON_CARD or fake_graphs.Graph.replays == 4 * 2 + 2 + 3
    assert runner.warning is None


def test_a_step_waits_once_and_fetches_only_the_rows_that_the_device_cannot_sample(monkeypatch):
    runner, waits = GpuRunner(program_of(random_model("tiny", DEVICE, NARROW)), str(DEVICE)), []
    logits = selfcheck.probe_logits(runner, 2)
    monkeypatch.setattr(runner, "_wait", lambda wait=runner._wait: waits.append(wait()))
    segment = Segment(selfcheck.probe_tokens(runner.shape.vocab_size, 2), 0, [0], 2)
    top, row = runner.run(Batch([segment], [RowSampling(0, 0, 0, 1, 0), None])).outputs
    assert (len(waits), top.tokens[0]) == (1, logits[0].argmax())
    np.testing.assert_array_equal(row, logits[1])


@pytest.mark.parametrize(
    "segment",
    [Segment([1] * 17, 0, [0], 1), Segment([1], 0, [9], 1), Segment([1], 1, [0], 1, 9), Segment([320], 0, [0], 1)],
)
def test_a_segment_out_of_bounds_never_reaches_the_kernels(segment):
    runner = GpuRunner(program_of(random_model("tiny", DEVICE, NARROW)), str(DEVICE), use_graphs=False)
    runner.reserve(1)
    with pytest.raises(ValueError, match="segment"):
        forward(runner, [segment])
