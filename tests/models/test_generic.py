"""Models with no family, on transformers' own layers. benchmarks/architectures.py tries every architecture."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.olmo3 import modeling_olmo3

from foredraft.decoding.batch import Segment, whole_text
from foredraft.decoding.errors import StartupError
from foredraft.decoding.output import Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.generic import attention
from foredraft.models.loading import load_drafter, load_target
from foredraft.models.runner import forward
from foredraft.text import hub
from support import architectures, tiny
from support.architectures import THRESHOLD, TOKENS, stock_logits
from support.simulator import Simulation

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": THRESHOLD}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


@pytest.fixture(scope="module")
def model():
    """It has sliding layers and full ones."""
    return architectures.model("olmo3")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("olmo3"))


@pytest.fixture(scope="module")
def target(folder):
    return load_target(folder)


def edited(folder, tmp_path, **changes):
    path = shutil.copytree(folder, tmp_path / "edited") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(path.parent)


@pytest.mark.parametrize(
    "model_type",
    [
        "opt",  # Learned positions, and a mask of its own for padding.
        "deepseek_v3",  # Keys and values of different sizes, and experts.
        "llama4_text",  # Chunks, which only the mask tells of, and a scale that goes by the cache's length.
        "granite_swa",  # Sinks.
        "vaultgemma",  # Soft caps.
        "diffllama",  # Two calls of attention in a layer.
    ],
)
def test_the_logits_are_transformers_past_every_window_in_any_pieces(model_type, tmp_path):
    made = architectures.model(model_type)
    runner = load_target(tiny.save(made, tmp_path)).runner
    assert runner.kernels == "transformers"
    assert architectures.error(runner, stock_logits(made)) < 1e-4


def test_the_target_says_what_it_is_and_promises_only_the_distribution(target):
    assert not target.invariant
    assert "runs on transformers' layers" in target.warning and "SAME_DISTRIBUTION" in target.warning


def test_a_drafter_forks_in_the_middle_of_a_page_that_the_same_pass_writes(model, folder):
    runner, branch = load_drafter(folder), [*TOKENS[:70], 9, 8]
    runner.reserve(6)
    forward(runner, [whole_text(TOKENS[:67], 0)])
    segments = [Segment(TOKENS[67:75], 67, range(5), 1), Segment(branch[70:], 70, [0, 1, 2, 3, 5], 1, fork=4)]
    expected = [stock_logits(model, TOKENS[:75])[-1], stock_logits(model, branch)[-1]]
    np.testing.assert_allclose(forward(runner, segments), expected, atol=2e-4)


def test_a_drafter_runs_ahead_of_a_target_of_a_family_and_changes_no_token(tmp_path):
    made = tiny.model("qwen2")
    target = CpuRunner(tiny.program(made), threads=1)
    # Seed-OSS has no family, and with these settings it has Qwen2's layers, so most drafts are right.
    twin = tiny.model("seed_oss", attention_bias=True, attention_out_bias=False)
    twin.load_state_dict(tiny.blurred(made).state_dict())
    drafter = load_drafter(tiny.save(twin, tmp_path))
    assert drafter.kernels == "transformers"
    modes = (Mode.OFF, Mode.SERIAL, Mode.PIPELINED)
    requests = [Request(str(mode), tuple(TOKENS[:20]), 30, Sampling(1, 0.7), Speculation(mode)) for mode in modes]
    simulation = Simulation(target, drafter)
    alone, *drafted = simulation.run(requests)
    assert simulation.seen["forks"]
    for stream in drafted:
        assert stream.ids == alone.ids
        assert sum(token.origin == Origin.ACCEPTED for token in stream.tokens) > 10


def test_a_long_prompt_attends_in_blocks(model, target, monkeypatch):
    heights, eager = [], modeling_olmo3.eager_attention_forward
    expected = stock_logits(model)

    def counting(module, query, *others, **arguments):
        heights.append(query.shape[2])
        return eager(module, query, *others, **arguments)

    monkeypatch.setattr(modeling_olmo3, "eager_attention_forward", counting)
    monkeypatch.setattr(attention, "_MOST_SCORES", 4 * len(TOKENS) * 50)
    target.runner.reserve(8)
    np.testing.assert_allclose(forward(target.runner, [whole_text(TOKENS, len(TOKENS))]), expected, atol=2e-4)
    assert heights[:3] == [50, 50, 20]


def test_longrope_follows_the_served_context_and_not_the_batch(tmp_path):
    made = architectures.model("olmo2", rope_parameters=LONGROPE)
    long, short = load_target(tiny.save(made, tmp_path)), load_target(str(tmp_path), context_length=THRESHOLD)
    for loaded, length in ((long, len(TOKENS)), (short, THRESHOLD)):
        loaded.runner.reserve(2)
        logits = forward(loaded.runner, [whole_text(TOKENS[:20], 20)])
        np.testing.assert_allclose(logits, stock_logits(made, TOKENS[:length])[:20], atol=2e-4)
    assert long.fingerprint != short.fingerprint


def test_the_fingerprint_covers_the_type_and_the_code_of_the_layers(folder, target, monkeypatch):
    assert load_target(folder, kernels="vendor").fingerprint == target.fingerprint
    narrow = load_target(folder, dtype="bfloat16")
    assert narrow.fingerprint != target.fingerprint
    assert (narrow.dtype, narrow.runner.page_bytes) == ("bfloat16", target.runner.page_bytes // 2)
    monkeypatch.setattr("foredraft.models.loading.transformers.__version__", "5.99.0")
    assert load_target(folder).fingerprint != target.fingerprint


def test_scores_beyond_float16_are_served_and_activations_beyond_it_are_refused(tmp_path):
    made = architectures.model("olmo")
    layer = made.model.layers[0]
    for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
        projection.weight.data *= 300
    assert load_target(tiny.save(made, tmp_path), dtype="float16").dtype == "float16"
    for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
        projection.weight.data *= 300
    with pytest.raises(StartupError, match=r"not finite in torch\.float16"):
        load_target(tiny.save(made, tmp_path / "larger"), dtype="float16")


def mixes_neighbours(hidden, **_):
    return {"hidden_states": hidden + 0.02 * torch.nn.functional.pad(hidden, (0, 0, 1, -1))}


def has_a_capacity(hidden, **_):
    fits = torch.arange(hidden.shape[:2].numel()).view(*hidden.shape[:2], 1) < 50
    return {"hidden_states": hidden * fits}


def follows_the_longest_text(hidden, position_ids, **_):
    return {"hidden_states": hidden + (position_ids.max() > 400)}


def goes_by_the_length_of_its_cache(hidden, cache, **_):
    return {"hidden_states": hidden + (cache is not None and cache.get_seq_length() > 400)}


@pytest.mark.parametrize(
    ("quirk", "told"),
    [
        (mixes_neighbours, "mixes or counts tokens outside attention"),
        (has_a_capacity, "how many rows a pass has"),
        (follows_the_longest_text, "beside one at the end of the context"),
        (goes_by_the_length_of_its_cache, "decodes at the end of the context"),
        (lambda hidden, **_: {"indices": torch.zeros(1)}, "the unknown argument 'indices'"),
        (lambda hidden, attention_mask, **_: {"attention_mask": torch.add(attention_mask, 1)}, "computes with its"),
        (lambda hidden, attention_mask, **_: {"attention_mask": attention_mask[:, :1]}, "computes with its"),
        (lambda hidden, **_: {"attention_mask": None}, "does not get one of transformers' causal masks"),
    ],
)
def test_layers_that_pages_cannot_follow_are_refused_with_the_cause(folder, monkeypatch, quirk, told):
    """In 16 bits, whose rounding would hide the first of them."""
    plain = modeling_olmo3.Olmo3Attention.forward

    def quirky(self, hidden_states, **arguments):
        return plain(self, **{"hidden_states": hidden_states} | arguments | quirk(hidden_states, **arguments))

    monkeypatch.setattr(modeling_olmo3.Olmo3Attention, "forward", quirky)
    with pytest.raises(StartupError, match=f"has no family in Foredraft, .*{told}"):
        load_target(folder, dtype="bfloat16")


def test_a_mask_that_looks_ahead_is_refused(folder, monkeypatch):
    monkeypatch.setattr(modeling_olmo3, "create_causal_mask", transformers.masking_utils.create_bidirectional_mask)
    with pytest.raises(StartupError, match="lets a token see later ones"):
        load_target(folder)


def test_the_check_reaches_past_a_window_that_is_longer_than_its_text(folder, monkeypatch):
    def causal_only(*sizes, mask_function, **others):
        return transformers.masking_utils.sdpa_mask(*sizes, **others)

    monkeypatch.setattr(attention, "sdpa_mask", causal_only)
    with pytest.raises(StartupError, match="its logits differ"):
        load_target(folder)


@pytest.mark.parametrize(
    ("option", "value"),
    [("quantization", "int8"), ("kv_cache_dtype", "float16"), ("kernels", "bfloat16"), ("allow_fallback", False)],
)
def test_an_option_that_needs_a_family_is_refused_by_name(folder, option, value):
    for load in (lambda: load_target(folder, **{option: value}), lambda: hub.fetch_pair(folder, None, {option: value})):
        with pytest.raises(StartupError, match=f"^{option} is .* needs a family"):
            load()


def test_ranks_and_block_drafters_are_refused(folder, tmp_path):
    with pytest.raises(StartupError, match=r"^tensor_parallel is 2"):
        load_target(folder, group=SimpleNamespace(rank=0, size=2))
    blocks = edited(folder, tmp_path, dflash_config={})
    for load in (lambda: hub.fetch_pair(folder, blocks), lambda: BlockCheckpoint(blocks, folder)):
        with pytest.raises(StartupError, match="needs a target with a family"):
            load()


def test_a_weight_that_is_missing_or_misshapen_is_not_made_up(folder, tmp_path):
    damaged = edited(folder, tmp_path, intermediate_size=40)
    with pytest.raises(StartupError, match=r"down_proj.weight of .* is \[64, 48\], but its config needs \[64, 40\]"):
        load_target(damaged)
    weights = load_file(Path(folder) / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, Path(damaged) / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks the weight model\.norm\.weight"):
        load_target(damaged)


def test_no_code_that_a_config_names_is_run(folder, tmp_path):
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    kernels = {"attn_implementation": "someone/attention", "experts_implementation": "someone/experts"}
    name = edited(folder, tmp_path, auto_map=own, **kernels)
    (Path(name) / "own.py").write_text("raise SystemExit('remote code ran')")
    assert load_target(name).runner.kernels == "transformers"
