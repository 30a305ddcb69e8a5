import random

import numpy as np
import pytest
import torch

from foredraft.decoding.batch import Segment
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.plain import PlainRunner
from support import tiny

MIXED_LAYERS = ["sliding_attention", "full_attention"]


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **parameters}}


ARCHITECTURES = {
    "llama": ("llama", {}),
    "llama, biased and tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama, odd sizes": ("llama", {"hidden_size": 36, "head_dim": 6, "intermediate_size": 51, "vocab_size": 333}),
    "llama, one key head": ("llama", {"num_attention_heads": 32, "num_key_value_heads": 1, "head_dim": 80}),
    "llama3 rope": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "linear rope": ("llama", rope("linear")),
    "dynamic rope": ("llama", rope("dynamic")),
    "yarn rope": ("llama", rope("yarn", original_max_position_embeddings=128)),
    "qwen2": ("qwen2", {}),
    "qwen2, sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "layer_types": MIXED_LAYERS}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "gemma3": ("gemma3_text", {"sliding_window": 7, "layer_types": MIXED_LAYERS, "final_logit_softcapping": 5.0}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}
RUNNERS = {"kernels": lambda model: CpuRunner(model, threads=2), "plain": lambda model: PlainRunner(model, "cpu")}
TOKENS = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=75)


def build(name):
    family, overrides = ARCHITECTURES[name]
    return tiny.model(family, **overrides)


def reference(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def in_pieces(runner, seed):
    """The logits of TOKENS, from random chunks, with rejected drafts to roll back and with batch mates."""
    rng, rows, start = random.Random(seed), [], 0
    pages = rng.sample(range(12), 12)
    runner.reserve(12)
    while start < len(TOKENS):
        chunk = TOKENS[start : start + rng.choice([1, 1, 2, 3, 5, 6, 7, 13, 30])]
        rejected = rng.choices(TOKENS, k=rng.randrange(5))
        mates = [Segment(rng.choices(TOKENS, k=rng.randint(1, 9)), 0, [page], 1) for page in pages[: rng.randrange(4)]]
        logits = runner.forward([*mates, Segment(chunk + rejected, start, pages[4:], len(chunk + rejected))])
        rows.append(logits[len(mates) :][: len(chunk)])
        start += len(chunk)
    return np.concatenate(rows)


def at_once(runner):
    runner.reserve(5)
    return runner.forward([Segment(TOKENS, 0, range(5), len(TOKENS))])


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_stock_transformers(name, runner):
    model = build(name)
    expected = reference(model)
    np.testing.assert_allclose(in_pieces(RUNNERS[runner](model), seed=1), expected, atol=2e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "llama, biased and tied"])
def test_16_bit_weights_are_computed_with_in_float32(name, dtype):
    model = build(name)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    logits = at_once(CpuRunner(model, threads=1))
    np.testing.assert_allclose(logits, reference(model.float()), atol=5e-5)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16, "int8"], ids=str)
@pytest.mark.parametrize("name", ["llama", "llama, odd sizes", "llama, one key head", "gemma3", "gpt2"])
def test_a_rows_bits_depend_on_nothing_but_its_text(name, weights):
    model = build(name) if weights == "int8" else build(name).to(weights)
    whole = at_once(CpuRunner(model, threads=1, quantize=weights == "int8"))
    runner = CpuRunner(model, threads=3, quantize=weights == "int8")
    for seed in range(4):
        np.testing.assert_array_equal(in_pieces(runner, seed), whole)


@pytest.mark.parametrize("name", ["llama", "llama, odd sizes", "gpt2"])
def test_the_quantised_path_stays_close(name):
    model = build(name)
    expected = reference(model)
    error = at_once(CpuRunner(model, threads=2, quantize=True)) - expected
    assert 0 < error.std() < 0.04 * expected.std()


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_fork_sees_what_the_same_pass_wrote_before_it(runner):
    runner = RUNNERS[runner](build("llama"))
    expected = at_once(runner)
    runner.forward([Segment(TOKENS[:18], 0, [3, 4], 0)])
    logits = runner.forward([Segment([*TOKENS[18:20], 5, 6], 18, [3, 4], 1), Segment([TOKENS[20]], 20, [3, 0], 1, 4)])
    np.testing.assert_allclose(logits[1], expected[20], rtol=0, atol=2e-4 if runner.kernels == "torch" else 0)


def test_what_another_request_left_in_a_page_cannot_leak():
    runner = CpuRunner(build("llama"), threads=1)
    clean = at_once(runner)
    runner._cache.kv.fill(np.nan)
    np.testing.assert_array_equal(runner.forward([Segment(TOKENS[:19], 0, [3, 1], 19)]), clean[:19])


@pytest.mark.parametrize(
    "segment", [Segment([1] * 17, 0, [0], 1), Segment([1], 0, [9], 1), Segment([1], tiny.CONTEXT, [0] * 40, 1)]
)
def test_a_segment_out_of_bounds_never_reaches_the_kernels(segment):
    with pytest.raises(ValueError, match="segment"):
        CpuRunner(build("llama"), threads=1).forward([segment])
