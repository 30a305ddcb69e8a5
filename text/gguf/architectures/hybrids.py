"""Hybrids, in which most layers have a convolution or a recurrent state in place of attention."""

from foredraft.decoding.errors import StartupError
from foredraft.text.gguf.architectures import parts
from foredraft.text.gguf.architectures.keys import Keys, Settings

# The tensor by which each kind of Nemotron-H's layers is known.
_NEMOTRON_LAYERS = {
    "linear_attention": "ssm_in.weight",
    "full_attention": "attn_q.weight",
    "moe": "ffn_gate_inp.weight",
    "mlp": "ffn_up.weight",
}


def lfm2(keys: Keys) -> Settings:
    """The file has the MLP's final width, which config.json leaves to a formula."""
    return _lfm2(keys) | {"model_type": "lfm2", "block_auto_adjust_ff_dim": False}


def lfm2_moe(keys: Keys) -> Settings:
    settings = _lfm2(keys) | parts.narrow_experts(keys, parts.SIGMOID)
    return settings | {
        "model_type": "lfm2_moe",
        "num_dense_layers": keys.get("leading_dense_block_count", int, 0),
        "use_expert_bias": keys.has("exp_probs_b.bias"),
    }


def qwen3_5(keys: Keys) -> Settings:
    return _qwen_hybrid(keys) | parts.mlp(keys) | {"model_type": "qwen3_5_text"}


def qwen3_5_moe(keys: Keys) -> Settings:
    """Qwen3-Next too: it differs only in fusing some projections, and the converter takes the largest one apart."""
    keys.ignore("feed_forward_length")  # No layer has a plain MLP.
    settings = _qwen_hybrid(keys) | parts.narrow_experts(keys, parts.SOFTMAX)
    return settings | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
    }


def nemotron_h(keys: Keys) -> Settings:
    """No layer has RoPE, although the converter writes its keys."""
    keys.ignore("rope.dimension_count", "rope.freq_base")
    layer_types, mamba = _nemotron_layers(keys), parts.scan_sizes(keys)
    heads = parts.attention_heads(keys, among=[kind == "full_attention" for kind in layer_types])
    older_epsilon = keys.get("attention.layer_norm_epsilon", float, 1e-5)
    settings = parts.stream(keys) | heads | _nemotron_feed_forward(keys, layer_types)
    return settings | {
        "model_type": "nemotron_h",
        "layers_block_type": layer_types,
        "layer_norm_epsilon": keys.get("attention.layer_norm_rms_epsilon", float, older_epsilon),
        "mamba_num_heads": mamba.heads,
        "mamba_head_dim": mamba.head_size,
        "n_groups": mamba.groups,
        "ssm_state_size": mamba.key_size,
        "conv_kernel": mamba.taps,
        "use_conv_bias": keys.has("ssm_conv1d.bias"),
        "use_bias": keys.has("ssm_in.bias"),
    }


def _lfm2(keys: Keys) -> Settings:
    attends = [heads > 0 for heads in keys.by_layer("attention.head_count_kv")]
    settings = parts.decoder(keys, attends) | parts.mlp(keys)
    epsilon = settings.pop("rms_norm_eps")
    return settings | {
        "layer_types": ["full_attention" if switch else "conv" for switch in attends],
        "norm_eps": epsilon,
        "conv_L_cache": keys.size("shortconv.l_cache"),
    }


def _qwen_hybrid(keys: Keys) -> Settings:
    keys.ignore("rope.dimension_sections")  # They divide the pairs among the axes of an image. Text has only one.
    recurs = keys.pattern("attention.recurrent_layers", keys.size("full_attention_interval", 4))
    settings = parts.decoder(keys, among=[not switch for switch in recurs], partly_rotary=True)
    delta_net = parts.scan_sizes(keys)
    settings |= parts.attention_bias(keys)
    return settings | {
        "layer_types": ["linear_attention" if switch else "full_attention" for switch in recurs],
        "linear_num_value_heads": delta_net.heads,
        "linear_value_head_dim": delta_net.head_size,
        "linear_num_key_heads": delta_net.groups,
        "linear_key_head_dim": delta_net.key_size,
        "linear_conv_kernel_dim": delta_net.taps,
    }


def _nemotron_layers(keys: Keys) -> list[str]:
    """Each layer's kind. The keys cannot tell an MLP from experts, so the tensors do."""
    kinds = {
        layer: kind
        for kind, tensor in _NEMOTRON_LAYERS.items()
        for layer, is_there in enumerate(keys.layers_with(tensor))
        if is_there
    }
    if unknown := [layer for layer in range(keys.layers) if layer not in kinds]:
        raise StartupError(f"{keys.model.name} has no weights of a known kind of layer in blk.{unknown[0]}")
    return [kinds[layer] for layer in range(keys.layers)]


def _nemotron_feed_forward(keys: Keys, layer_types: list[str]) -> Settings:
    """The MLPs and the experts. The converter may give a model without experts the keys of transformers' defaults."""
    keys.ignore(
        "feed_forward_length", "expert_shared_count"
    )  # The shared experts are one MLP, with a width of its own.
    settings: Settings = {"mlp_bias": keys.has("ffn_up.bias") or keys.has("ffn_up_shexp.bias")}
    if "mlp" in layer_types:
        settings["intermediate_size"] = keys.model.tensors[f"blk.{layer_types.index('mlp')}.ffn_up.weight"].shape[0]
    if "moe" not in layer_types:
        keys.ignore("expert_")
        return settings
    settings |= parts.routed_experts(keys)
    return settings | {
        "moe_shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.get("moe_latent_size", int, 0) or None,
    }
