"""Decoders in which every layer attends, with an MLP or with experts."""

from foredraft.text.gguf.architectures import parts
from foredraft.text.gguf.architectures.keys import Keys, Settings
from foredraft.text.gguf.architectures.rope import scaled_rope


def llama(keys: Keys) -> Settings:
    """Mistral and Mixtral are stored as Llama too."""
    if keys.get("expert_count", int, 0):
        return parts.decoder(keys) | parts.mlp(keys) | parts.local_experts(keys) | {"model_type": "mixtral"}
    biases = parts.attention_bias(keys) | {"mlp_bias": keys.has("ffn_up.bias")}
    return parts.decoder(keys) | parts.mlp(keys) | biases | {"model_type": "llama"}


def smollm3(keys: Keys) -> Settings:
    biases = parts.attention_bias(keys) | {"mlp_bias": keys.has("ffn_up.bias")}
    turns = list(map(int, keys.pattern("attention.rope_pattern", 4)))
    return parts.decoder(keys) | parts.mlp(keys) | biases | {"model_type": "smollm3", "no_rope_layers": turns}


def qwen2(keys: Keys) -> Settings:
    return parts.decoder(keys) | parts.mlp(keys) | {"model_type": "qwen2"}


def qwen3(keys: Keys) -> Settings:
    return parts.decoder(keys) | parts.mlp(keys) | parts.attention_bias(keys) | {"model_type": "qwen3"}


def qwen3_moe(keys: Keys) -> Settings:
    return qwen3(keys) | parts.narrow_experts(keys, parts.SOFTMAX) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def exaone4(keys: Keys) -> Settings:
    return parts.decoder(keys) | parts.mlp(keys) | parts.windows(keys, 4) | {"model_type": "exaone4"}


def phi3(keys: Keys) -> Settings:
    settings = parts.decoder(keys, partly_rotary=True) | parts.mlp(keys)
    original = settings["rope_parameters"].get("original_max_position_embeddings", keys.size("context_length"))
    window = keys.get("attention.sliding_window", int, 0) or None
    return settings | {"model_type": "phi3", "sliding_window": window, "original_max_position_embeddings": original}


def glm4_moe(keys: Keys) -> Settings:
    settings = parts.decoder(keys, partly_rotary=True) | parts.mlp(keys) | parts.attention_bias(keys)
    settings |= parts.routed_experts(keys)
    return settings | {
        "model_type": "glm4_moe",
        "use_qk_norm": keys.has("attn_q_norm.weight"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", int, 0),
        "n_shared_experts": keys.get("expert_shared_count", int),
        "num_nextn_predict_layers": 0,
    }


def gpt_oss(keys: Keys) -> Settings:
    """Its YaRN does not round the ends of the ramp, which older files do not say."""
    settings = parts.decoder(keys) | parts.mlp(keys) | parts.attention_bias(keys) | parts.local_experts(keys)
    keys.require("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    settings |= parts.windows(keys, 2, default_window=128)
    return settings | {
        "model_type": "gpt_oss",
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "rope_parameters": scaled_rope(keys, settings["head_dim"], truncates=False),
    }


def gpt2(keys: Keys) -> Settings:
    return {
        "model_type": "gpt2",
        "n_layer": keys.layers,
        "n_positions": keys.size("context_length"),
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_head": keys.size("attention.head_count"),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }
