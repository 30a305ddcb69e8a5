"""The settings that several architectures share."""

from typing import NamedTuple

from foredraft.text.gguf.architectures.keys import Keys, Settings
from foredraft.text.gguf.architectures.rope import scaled_rope

SOFTMAX, SIGMOID = 1, 2  # The values of `expert_gating_func`.
_SCAN_KEYS = ("ssm.time_step_rank", "ssm.inner_size", "ssm.group_count", "ssm.state_size", "ssm.conv_kernel")


class ScanSizes(NamedTuple):
    """The sizes of a Mamba2 or a Gated DeltaNet layer."""

    heads: int  # Of values.
    head_size: int
    groups: int  # The heads of a group share a key.
    key_size: int
    taps: int  # Of the convolution.


def stream(keys: Keys) -> Settings:
    """The sizes that depend on no kind of layer."""
    return {
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys.size("context_length"),
        "hidden_size": keys.size("embedding_length"),
    }


def attention_heads(keys: Keys, among: list[bool] | None = None) -> Settings:
    """The heads of all layers, or in a hybrid of those `among` which attend."""
    heads = keys.size("attention.head_count", among=among)
    head_size = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    keys.require("attention.value_length", head_size)
    kv_heads = keys.size("attention.head_count_kv", heads, among)
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size}


def decoder(keys: Keys, among: list[bool] | None = None, partly_rotary: bool = False) -> Settings:
    """What all families with RoPE have in common, apart from their MLPs."""
    heads = attention_heads(keys, among)
    settings = stream(keys) | heads
    return settings | {
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": scaled_rope(keys, heads["head_dim"], partly_rotary),
    }


def mlp(keys: Keys) -> Settings:
    return {"intermediate_size": keys.size("feed_forward_length")}


def attention_bias(keys: Keys) -> Settings:
    return {"attention_bias": keys.has("attn_q.bias")}


def windows(keys: Keys, period: int, default_window: int = 0) -> Settings:
    window = keys.get("attention.sliding_window", int, default_window)
    slides = keys.pattern("attention.sliding_window_pattern", period)
    layer_types = ["sliding_attention" if window and switch else "full_attention" for switch in slides]
    return {"sliding_window": window or None, "layer_types": layer_types}


def local_experts(keys: Keys) -> Settings:
    """Experts under Mixtral's names, which Granite and gpt-oss took over."""
    keys.require("expert_gating_func", SOFTMAX)
    return {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}


def narrow_experts(keys: Keys, scoring: int) -> Settings:
    """Experts with a width of their own, under Qwen's names, which LFM2 took over."""
    keys.require("expert_gating_func", scoring)
    return {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


def routed_experts(keys: Keys) -> Settings:
    """Experts that are chosen by DeepSeek V3's rule. What a file does not say is as in llama.cpp."""
    keys.require("expert_gating_func", SIGMOID)
    routes, groups = keys.layers_with("ffn_gate_inp.weight"), keys.get("expert_group_count", int, 0) or 1
    return {
        "n_routed_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count", among=routes),
        "moe_intermediate_size": keys.size("expert_feed_forward_length", among=routes),
        "n_group": groups,
        "topk_group": keys.get("expert_group_used_count", int, 0) or groups,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": float(keys.get("expert_weights_scale", float, 0) or 1),
    }


def scan_sizes(keys: Keys) -> ScanSizes:
    """The keys have the names that they got for Mamba 1, so the number of heads is called a rank."""
    heads, width, groups, key_size, taps = map(keys.size, _SCAN_KEYS)
    if width % heads or heads % groups:
        raise keys.refusal("ssm.time_step_rank")
    return ScanSizes(heads, width // heads, groups, key_size, taps)
