"""Gemma 2, 3 and 4."""

from foredraft.text.gguf.architectures import parts
from foredraft.text.gguf.architectures.keys import Keys, Settings
from foredraft.text.gguf.architectures.rope import plain_rope, proportional_rope


def gemma2(keys: Keys) -> Settings:
    settings = _gemma(keys, 46) | parts.windows(keys, 2, default_window=4096)
    return settings | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0),
    }


def gemma3(keys: Keys) -> Settings:
    settings = _gemma(keys, 62) | parts.windows(keys, 6)
    ropes = {"full_attention": settings["rope_parameters"], "sliding_attention": plain_rope(keys, "rope.freq_base_swa")}
    # transformers makes the mask of a window even where no layer has one.
    window = settings["sliding_window"] or keys.size("context_length")
    return settings | {"model_type": "gemma3_text", "rope_parameters": ropes, "sliding_window": window}


def gemma4(keys: Keys) -> Settings:
    """The text part of the unified models is a Gemma 4 with neither experts nor embeddings for each layer."""
    shared_layers = keys.get("attention.shared_kv_layers", int, 0)
    if not 0 <= shared_layers < keys.layers:
        raise keys.refusal("attention.shared_kv_layers")
    own_table = keys.model.tensors.get("per_layer_token_embd.weight")
    settings = parts.stream(keys) | _gemma4_attention(keys) | _gemma4_mlp(keys, shared_layers) | _soft_cap(keys)
    return settings | {
        "model_type": "gemma4_text",
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "num_kv_shared_layers": shared_layers,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": own_table.shape[0] if own_table else 0,
    }


def _gemma(keys: Keys, layers_of_27b: int) -> Settings:
    """The file lacks the scale of the scores. It follows the head's size in all models but those of 27B."""
    settings = parts.decoder(keys) | parts.mlp(keys) | _soft_cap(keys)
    is_27b = keys.layers == layers_of_27b
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"]
    return settings | {"query_pre_attn_scalar": scalar}


def _soft_cap(keys: Keys) -> Settings:
    return {"final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None}


def _gemma4_attention(keys: Keys) -> Settings:
    """Keys with no suffix describe the full layers, but transformers' main settings describe the sliding ones."""
    windows = parts.windows(keys, 6, default_window=512)
    slides = [kind == "sliding_attention" for kind in windows["layer_types"]]
    if slides[-1] or not any(slides):  # transformers would make the last layer a full one.
        raise keys.refusal("attention.sliding_window_pattern")
    full = parts.attention_heads(keys, among=[not switch for switch in slides])
    head_size = keys.size("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.require(key, head_size)
    overrides = {setting: full[setting] for setting in ("head_dim", "num_key_value_heads")}
    settings = windows | parts.attention_bias(keys)
    return settings | {
        "num_attention_heads": keys.size("attention.head_count"),
        "num_key_value_heads": keys.size("attention.head_count_kv", among=slides),
        "head_dim": head_size,
        "per_layer_config": {layer: overrides for layer, switch in enumerate(slides) if not switch},
        "attention_k_eq_v": not keys.layers_with("attn_v.weight")[slides.index(False)],
        "rope_parameters": {
            "full_attention": proportional_rope(keys, full["head_dim"]),
            "sliding_attention": plain_rope(keys, "rope.freq_base_swa"),
        },
    }


def _gemma4_mlp(keys: Keys, shared_layers: int) -> Settings:
    """The layers that share keys and values may have an MLP of twice the width. All layers have experts, or none."""
    widths = keys.by_layer("feed_forward_length")
    units, is_doubled = widths[0], widths[-1] != widths[0]
    if is_doubled and widths != [units] * (keys.layers - shared_layers) + [2 * units] * shared_layers:
        raise keys.refusal("feed_forward_length")
    settings = {"intermediate_size": units, "use_double_wide_mlp": is_doubled}
    if not keys.get("expert_count", int, 0):
        return settings
    experts = parts.narrow_experts(keys, parts.SOFTMAX)
    top_k = experts.pop("num_experts_per_tok")
    return settings | experts | {"enable_moe_block": True, "top_k_experts": top_k}
