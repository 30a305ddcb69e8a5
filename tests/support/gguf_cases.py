"""For each architecture of GGUF, tiny originals and the keys that llama.cpp's converter writes for them."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    architecture: str
    family: str
    settings: dict  # Of the original, beyond those in `tiny.SIZES`.
    keys: dict  # What the converter makes of them.
    tensors: dict = {}  # noqa: RUF012


def scan(heads, width, groups, key_size):
    sizes = {"time_step_rank": heads, "inner_size": width, "group_count": groups, "state_size": key_size}
    return {f".ssm.{key}": value for key, value in (sizes | {"conv_kernel": 4}).items()}


EXPERTS = {".expert_count": 8, ".expert_used_count": 3}
NARROW = EXPERTS | {".expert_feed_forward_length": 32}
GROUPS = {"n_group": 4, "topk_group": 2}
ROUTED = NARROW | {".expert_group_count": 4, ".expert_group_used_count": 2, ".expert_weights_scale": 1.5}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 4.0}
SCALES = {".attention.scale": 0.1, ".embedding_scale": 3.0, ".residual_scale": 0.3, ".logit_scale": 4.0}
GRANITE_4 = SCALES | scan(8, 128, 2, 24) | {".expert_shared_feed_forward_length": 72}
GRANITE_H = GRANITE_4 | {".attention.head_count_kv": [0, 2], ".rope.scaling.finetuned": False}
LFM2 = {".attention.head_count_kv": [0, 2], ".shortconv.l_cache": 3}
SIX_HEADS = {"linear_num_value_heads": 6, "linear_value_head_dim": 32}  # With four, tiling would be its own inverse.
DELTA_NET = scan(6, 192, 2, 16) | {".full_attention_interval": 2, ".rope.dimension_count": 4}
QWEN_EXPERTS = DELTA_NET | NARROW | {".expert_shared_feed_forward_length": 40, ".feed_forward_length": None}
NEMOTRON = scan(4, 96, 2, 16) | {".attention.head_count_kv": [0, 0, 2, 0], ".rope.dimension_count": 84}
GEMMA4 = {".attention.key_length": 32, ".attention.key_length_swa": 16, ".attention.sliding_window": 7}
GEMMA4_ROPE = {"rope_freqs.weight": np.array([1] * 4 + [1e30] * 12, np.float32)}
SLIDES = [True, True, False, True, False]
CASES = {  # Mixtures of experts, hybrids and Gemma 4.
    "mixtral": Case("llama", "mixtral", {}, EXPERTS),
    "qwen3 with experts": Case("qwen3moe", "qwen3_moe", {"norm_topk_prob": True}, NARROW),
    "glm4": Case(
        "glm4moe",
        "glm4_moe",
        GROUPS | {"use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2, "norm_topk_prob": False},
        ROUTED | {".rope.dimension_count": 8, ".expert_shared_count": 2, ".leading_dense_block_count": 1},
    ),
    "gpt-oss": Case(
        "gpt-oss",
        "gpt_oss",
        {"swiglu_limit": 7.0, "max_position_embeddings": 2**17},
        NARROW
        | {".attention.sliding_window": 9, ".rope.scaling.type": "yarn", ".rope.scaling.factor": 32.0}
        | {".rope.scaling.original_context_length": 4096},
    ),
    "granite with experts": Case("granitemoe", "granitemoe", GRANITE, SCALES | EXPERTS),
    "granite with a shared MLP": Case(
        "granitemoe",
        "granitemoehybrid",
        GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
        GRANITE_4 | EXPERTS,
    ),
    "granite hybrid": Case("granitehybrid", "granitemoehybrid", GRANITE | {"mamba_n_groups": 2}, GRANITE_H | EXPERTS),
    "granite hybrid, dense": Case(
        "granitehybrid", "granitemoehybrid", GRANITE | {"mamba_n_groups": 2, "num_local_experts": 0}, GRANITE_H
    ),
    "lfm2": Case("lfm2", "lfm2", {"tie_word_embeddings": True}, LFM2 | {".feed_forward_length": 96}),
    "lfm2 with experts": Case(
        "lfm2moe",
        "lfm2_moe",
        {"tie_word_embeddings": True},
        LFM2 | NARROW | {".leading_dense_block_count": 1, ".expert_gating_func": 2},
    ),
    "qwen3.5": Case("qwen35", "qwen3_5_text", SIX_HEADS, DELTA_NET | {".rope.dimension_sections": [1, 1, 0, 0]}),
    "qwen3.5 with experts": Case("qwen35moe", "qwen3_5_moe_text", SIX_HEADS, QWEN_EXPERTS),
    "qwen3-next": Case("qwen3next", "qwen3_next", SIX_HEADS, QWEN_EXPERTS),
    "nemotron": Case("nemotron_h", "nemotron_h", {"hybrid_override_pattern": "M-*-"}, NEMOTRON),
    "nemotron with experts": Case(
        "nemotron_h_moe",
        "nemotron_h",
        GROUPS | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 32},
        NEMOTRON
        | ROUTED
        | {".feed_forward_length": [0, 32, 0, 32], ".expert_shared_feed_forward_length": 40}
        | {".expert_weights_norm": True, ".moe_latent_size": 32},
    ),
    "gemma4 with shared KV": Case(
        "gemma4",
        "gemma4_text",
        {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 5.0}
        | {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in SLIDES]},
        GEMMA4
        | {".attention.sliding_window_pattern": SLIDES, ".attention.shared_kv_layers": 2}
        | {".feed_forward_length": [104] * 3 + [208] * 2, ".embedding_length_per_layer_input": 16}
        | {".final_logit_softcapping": 5.0},
        GEMMA4_ROPE,
    ),
    "gemma4 with experts": Case(
        "gemma4",
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
        GEMMA4 | NARROW | {".attention.sliding_window_pattern": [True, False], ".attention.head_count_kv": [2, 1]},
        GEMMA4_ROPE,
    ),
}


def rope(kind, **parameters):
    return {"rope_type": kind, "rope_theta": 5e4, **parameters}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
SHORT, LONG = np.linspace(1, 2, 6, dtype=np.float32), np.linspace(2, 7, 6, dtype=np.float32)
LONGROPE = rope("longrope", short_factor=SHORT.tolist(), long_factor=LONG.tolist(), partial_rotary_factor=0.75)
GEMMA = {"tie_word_embeddings": True, "sliding_window": 8, "query_pre_attn_scalar": 16}
DENSE_CASES = {
    "llama with biases": Case("llama", "llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}, {}),
    "llama 3": Case("llama", "llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, {}),
    "qwen2": Case("qwen2", "qwen2", {}, {}),
    "qwen3 with yarn": Case(
        "qwen3",
        "qwen3",
        {"rope_parameters": rope("yarn", factor=4.0, original_max_position_embeddings=128)},
        {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0, ".rope.scaling.original_context_length": 128},
    ),
    "gemma2": Case(
        "gemma2",
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 9.0},
        {".attention.sliding_window": 8, ".attn_logit_softcapping": 3.0, ".final_logit_softcapping": 9.0},
    ),
    "gemma3": Case(
        "gemma3",
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {".attention.sliding_window": 8, ".rope.scaling.type": "linear", ".rope.scaling.factor": 8.0},
    ),
    "phi3": Case(
        "phi3",
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16, "sliding_window": 8},
        {".rope.dimension_count": 12, ".rope.scaling.original_context_length": 16, ".attention.sliding_window": 8},
        {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG},
    ),
    "granite": Case(
        "granite",
        "granite",
        {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 4.0},
        {".attention.scale": 0.1, ".embedding_scale": 3.0, ".residual_scale": 0.3, ".logit_scale": 4.0}
        | {".attention.head_count_kv": [2, 2], ".expert_count": 0, ".ssm.conv_kernel": 4},
    ),
    "smollm3": Case("smollm3", "smollm3", {"num_hidden_layers": 4}, {}),
    "exaone4": Case(
        "exaone4",
        "exaone4",
        {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
        {".attention.sliding_window": 8, ".attention.sliding_window_pattern": [False, True]},
    ),
    "gpt2": Case("gpt2", "gpt2", {}, {}),
}
