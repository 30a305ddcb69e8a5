"""Each family's program against transformers, on a tiny random model."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from foredraft.decoding.batch import whole_text
from foredraft.decoding.errors import StartupError
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.families import registry
from foredraft.models.loading import load_drafter, load_target
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Attention
from foredraft.models.program.taps import Taps, tap
from foredraft.models.runner import Batch
from foredraft.models.weights.matrix import FloatMatrix
from support import tiny
from support.operations import TOKENS, at_once, in_pieces

MIXED_LAYERS = ["sliding_attention", "full_attention"]
WIDE_WINDOW = {"sliding_window": 60}  # Wider than the probe at load, and narrower than TOKENS.


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **parameters}}


GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 3.0}
ONLY_ATTENTION = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 72}
GEMMA = {"sliding_window": 7, "layer_types": MIXED_LAYERS, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 9}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1] * 4, "long_factor": [1.5, 3.0] * 4}
PHI3_LONG = {"original_max_position_embeddings": 64, "rope_parameters": LONG_ROPE}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
GROUPS = {"n_group": 4, "topk_group": 2}
MAMBA_OPTIONS = {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": (0.1, 0.9)}
SHARED_KV = {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *MIXED_LAYERS * 2], "num_kv_shared_layers": 2}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}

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
    "ministral": ("ministral", {"sliding_window": 9, "layer_types": MIXED_LAYERS}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite 4": ("granitemoehybrid", GRANITE | ONLY_ATTENTION | {"position_embedding_type": "rope"}),
    "granite 4, no positions": ("granitemoehybrid", GRANITE | ONLY_ATTENTION),
    "phi3": ("phi3", {"sliding_window": 21, "partial_rotary_factor": 0.75}),
    "phi3, longrope": ("phi3", PHI3_LONG),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5}),
    "gemma3": ("gemma3_text", GEMMA),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "exaone4": ("exaone4", {"sliding_window": 9, "layer_types": MIXED_LAYERS}),
    "exaone4, no window": ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    "granitemoe": ("granitemoe", GRANITE),
    "granite 4, Mamba's options": ("granitemoehybrid", MAMBA_OPTIONS | {"num_local_experts": 0}),
    "granite 4, hybrid with experts": ("granitemoehybrid", GRANITE),
    "mixtral": ("mixtral", {"sliding_window": 21}),
    "qwen3_moe, not renormalised": ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1], **QWEN_WINDOW}),
    "glm4_moe, no shared expert": ("glm4_moe", {"n_shared_experts": 0, "norm_topk_prob": False}),
    "glm4_moe": ("glm4_moe", GROUPS | {"use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2}),
    "gpt_oss": ("gpt_oss", {"swiglu_alpha": 1.4}),
    "lfm2": ("lfm2", {"block_ffn_dim_multiplier": 1.5}),
    "lfm2, biased": ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2_moe", {"routed_scaling_factor": 1.5}),
    "qwen3_5, biased": ("qwen3_5_text", {"attention_bias": True, "linear_conv_kernel_dim": 3}),
    "qwen3_5": ("qwen3_5_text", {"tie_word_embeddings": True, **rope("yarn", original_max_position_embeddings=128)}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "qwen3_next": ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "nemotron_h": ("nemotron_h", {}),
    "nemotron_h, latent": ("nemotron_h", GROUPS | {"moe_latent_size": 48, "mlp_bias": True, "use_bias": True}),
    "gemma4, shared KV": ("gemma4_text", SHARED_KV | {"use_double_wide_mlp": True, "final_logit_softcapping": 5.0}),
    "gemma4, experts": ("gemma4_text", GEMMA_EXPERTS | K_IS_V | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified_text", K_IS_V | {"attention_bias": True}),
}
ONE_OF_EACH = list({family: name for name, (family, _) in ARCHITECTURES.items()}.values())


def build(name):
    family, overrides = ARCHITECTURES[name]
    return tiny.model(family, **overrides)


def test_every_family_has_a_case():
    assert {family for family, _ in ARCHITECTURES.values()} == set(registry.FAMILIES)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")  # GLM's empty shared expert.
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_stock_transformers(name):
    model = build(name)
    expected, program = tiny.logits(model, TOKENS), tiny.program(model)
    for runner in (CpuRunner(program, threads=2), TorchRunner(program)):
        np.testing.assert_allclose(in_pieces(runner, seed=1), expected, atol=2e-4)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_drafter_taps_transformers_hidden_states(name):
    model = build(name).requires_grad_(False)
    expected = torch.cat(model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1:], 2)[0]
    layers, width = range(model.config.num_hidden_layers), expected.shape[1]
    runner = TorchRunner(
        tap(tiny.program(model), Taps(tuple(layers), FloatMatrix(torch.eye(width), torch.float32), 0.0))
    )
    runner.reserve(5)
    features = runner.run(Batch([whole_text(TOKENS, 1)])).features
    np.testing.assert_allclose(features, torch.rms_norm(expected, [width]), atol=1e-4)


@pytest.mark.parametrize("forgotten", ["mark", "wanted"])
def test_a_family_that_forgets_a_call_is_told(forgotten, monkeypatch):
    monkeypatch.setattr(Builder, forgotten, lambda self, x: x)
    with pytest.raises(ValueError, match="call `wanted` once, and `mark` for each of its 2 layers"):
        tiny.program(tiny.model())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_saved_model_passes_the_checks_at_load(name, tmp_path):
    family, overrides = ARCHITECTURES[name]
    window = WIDE_WINDOW if (tiny.SIZES.get(family, {}) | overrides).get("sliding_window") else {}
    tiny.model(family, **overrides | window).bfloat16().save_pretrained(tmp_path)
    target = load_target(str(tmp_path), threads=2)
    assert (target.invariant, target.dtype, target.warning) == (True, "bfloat16", None)


def test_longrope_follows_the_served_context_and_never_the_batch(tmp_path):
    model = build("phi3, longrope")
    model.save_pretrained(tmp_path)
    short, long = load_target(str(tmp_path), context_length=64), load_target(str(tmp_path))
    of_short_text, of_long_text = tiny.logits(model, TOKENS[:20]), tiny.logits(model, TOKENS)[:20]
    assert np.abs(of_short_text - of_long_text).max() > 0.1  # transformers itself goes by the length of the text.
    np.testing.assert_allclose(at_once(short.runner, TOKENS[:20]), of_short_text, atol=2e-4)
    np.testing.assert_allclose(at_once(long.runner, TOKENS[:20]), of_long_text, atol=2e-4)
    assert short.invariant and long.invariant and short.fingerprint != long.fingerprint


@pytest.mark.parametrize("older_names", [False, True])
@pytest.mark.parametrize(("whole", "text"), [("gemma3", "gemma3_text"), ("mistral3", "mistral")])
def test_the_text_part_of_a_multimodal_checkpoint_is_served(whole, text, older_names, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    parts = {"text_config": tiny.model(text, **WIDE_WINDOW).config.to_dict(), "vision_config": vision}
    model = tiny.randomize(AutoModelForImageTextToText.from_config(AutoConfig.for_model(whole, **parts)))
    model.save_pretrained(tmp_path, save_original_format=older_names)
    names = load_file(tmp_path / "model.safetensors")
    assert any(name.startswith("language_model." if older_names else "model.language_model.") for name in names)
    target = load_target(str(tmp_path))
    assert target.invariant
    np.testing.assert_allclose(at_once(target.runner), tiny.logits(model, TOKENS), atol=2e-4)


def test_a_wrong_family_is_refused_although_it_agrees_with_itself(tmp_path, monkeypatch):
    build("smollm3").save_pretrained(tmp_path)
    monkeypatch.setitem(registry.FAMILIES, "smollm3", registry.FAMILIES["llama"])
    with pytest.raises(StartupError, match=r"CPU kernels .* differ from transformers'; torch's kernels .* differ"):
        load_target(str(tmp_path))


@pytest.mark.parametrize("kernels", ["invariant", "vendor"])
def test_a_model_is_served_with_its_whole_window_and_its_soft_caps(tmp_path, kernels):
    model = tiny.model("gemma2", **ARCHITECTURES["gemma2"][1] | WIDE_WINDOW)
    model.save_pretrained(tmp_path)
    target = load_target(str(tmp_path), kernels=kernels)
    assert target.warning is None
    np.testing.assert_allclose(at_once(target.runner), tiny.logits(model, TOKENS), atol=2e-4)


@pytest.mark.parametrize(
    "mistake",
    [lambda window: None, lambda window: window and window + 1, lambda window: 60],
    ids=["forgotten", "one too wide", "in every layer"],
)
def test_a_wrong_window_is_caught_however_wide_it_is(tmp_path, monkeypatch, mistake):
    tiny.model("ministral", **WIDE_WINDOW, layer_types=MIXED_LAYERS).save_pretrained(tmp_path)
    record = Builder._record

    def record_wrongly(self, op):
        return record(self, replace(op, window=mistake(op.window)) if isinstance(op, Attention) else op)

    monkeypatch.setattr(Builder, "_record", record_wrongly)
    with pytest.raises(StartupError, match=r"CPU kernels .* differ from transformers'; torch's kernels .* differ"):
        load_target(str(tmp_path))


def test_a_mistral_config_that_lists_its_layers_is_a_ministral(tmp_path):
    model = build("ministral")
    model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "mistral"}))
    np.testing.assert_allclose(at_once(load_target(str(tmp_path)).runner), tiny.logits(model, TOKENS), atol=2e-4)


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    save_file(change(weights), folder / "model.safetensors")


def test_a_tensor_that_nothing_reads_is_refused_or_in_a_family_of_the_first_release_warned_of(tmp_path, caplog):
    stray = {"model.layers.0.self_attn.sinks": torch.ones(4), "model.layers.0.rotary_emb.inv_freq": torch.ones(8)}
    for name in ("smollm3", "llama"):
        build(name).save_pretrained(tmp_path / name)
        edit_weights(tmp_path / name, lambda weights: weights | stray)
    with pytest.raises(StartupError, match=r"1 weights that are not supported, such as layers.0.self_attn.sinks"):
        load_drafter(str(tmp_path / "smollm3"))
    with caplog.at_level(logging.WARNING):
        assert load_target(str(tmp_path / "llama")).invariant
    assert "1 weights that are not used, such as layers.0.self_attn.sinks" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()},
        lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"].flip(0)},
        lambda weights: {name.replace("model.embed_tokens", "lm_head"): value for name, value in weights.items()},
        lambda weights: {name.removeprefix("model."): value for name, value in weights.items()},
        lambda weights: weights | {"norm.weight": -weights["model.norm.weight"]},
    ],
    ids=["both", "both, unequal", "only the head", "no prefix", "a stray twin"],
)
def test_tied_tables_and_names_are_read_as_transformers_reads_them(change, tmp_path):
    build("llama, biased and tied").save_pretrained(tmp_path)
    edit_weights(tmp_path, change)
    assert load_target(str(tmp_path)).invariant  # The check at load compares the two.


@pytest.mark.parametrize(
    ("family", "settings", "told"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, "9 experts for each row, out of 8"),
        ("glm4_moe", {"n_group": 4, "topk_group": 1}, "3 experts for each row, out of 2"),
        ("glm4_moe", {"n_group": 3}, "8 experts, which cannot be chosen from 1 of 3 groups"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "4 recurrent heads, which cannot form 3 equal groups"),
    ],
)
def test_sizes_that_no_weight_contradicts_are_refused_too(family, settings, told):
    with pytest.raises(StartupError, match=told):
        tiny.program(tiny.model(family, **settings))
