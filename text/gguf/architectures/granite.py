"""Granite 3 and 4. The converter names a model by the layers that it has, whatever its class in transformers was."""

from foredraft.text.gguf.architectures import parts
from foredraft.text.gguf.architectures.keys import Keys, Settings

_HAS_ROPE = "rope.scaling.finetuned"  # Granite has borrowed this key as the switch for RoPE.


def granite(keys: Keys) -> Settings:
    """Dense Granite 4 is stored as Granite 3, with its one matrix for gate and up cut in two."""
    settings = _without_mamba(keys)
    units = keys.get("expert_shared_feed_forward_length", int, 0) or settings["intermediate_size"]
    return settings | {"model_type": "granite", "intermediate_size": units, "mlp_bias": keys.has("ffn_up.bias")}


def granite_moe(keys: Keys) -> Settings:
    """With a shared MLP beside the experts, it is a Granite 4 in which every layer attends."""
    settings = _without_mamba(keys) | parts.local_experts(keys)
    if not (shared_units := keys.get("expert_shared_feed_forward_length", int, 0)):
        return settings | {"model_type": "granitemoe"}
    return settings | {
        "model_type": "granitemoehybrid",
        "layer_types": ["full_attention"] * keys.layers,
        "position_embedding_type": "rope",
        "shared_intermediate_size": shared_units,
        "mamba_n_heads": 1,  # transformers checks that it divides the width, although no layer uses it.
    }


def granite_hybrid(keys: Keys) -> Settings:
    attends = [heads > 0 for heads in keys.by_layer("attention.head_count_kv")]
    settings, mamba = _granite(keys, attends), parts.scan_sizes(keys)
    expansion, rest = divmod(mamba.heads * mamba.head_size, settings["hidden_size"])
    if rest:
        raise keys.refusal("ssm.inner_size")
    if keys.get("expert_count", int, 0):
        settings |= parts.local_experts(keys)
    else:
        keys.ignore("expert_used_count")
        settings |= {"num_local_experts": 0, "num_experts_per_tok": 0}
    return settings | {
        "model_type": "granitemoehybrid",
        "layer_types": ["full_attention" if switch else "linear_attention" for switch in attends],
        "position_embedding_type": "rope" if keys.get(_HAS_ROPE, bool, True) else "nope",
        "shared_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "mamba_expand": expansion,
        "mamba_n_heads": mamba.heads,
        "mamba_d_head": mamba.head_size,
        "mamba_n_groups": mamba.groups,
        "mamba_d_state": mamba.key_size,
        "mamba_d_conv": mamba.taps,
        "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
        "mamba_proj_bias": keys.has("ssm_in.bias"),
    }


def _without_mamba(keys: Keys) -> Settings:
    """A Granite 4 has the keys of Mamba layers even if it has no such layer."""
    keys.require(_HAS_ROPE, True)
    keys.ignore("ssm.")
    return _granite(keys)


def _granite(keys: Keys, attends: list[bool] | None = None) -> Settings:
    settings = parts.decoder(keys, attends) | parts.mlp(keys) | parts.attention_bias(keys)
    return settings | {
        "attention_multiplier": keys.get("attention.scale", float, settings["head_dim"] ** -0.5),
        "embedding_multiplier": keys.get("embedding_scale", float, 1.0),
        "residual_multiplier": keys.get("residual_scale", float, 1.0),
        "logits_scaling": keys.get("logit_scale", float, 1.0),
    }
