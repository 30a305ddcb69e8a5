"""From a GGUF model's metadata to the settings that its config.json had."""

from collections.abc import Callable
from typing import Any, NamedTuple

from foredraft.decoding.errors import StartupError
from foredraft.text.gguf.model import REQUIRED, GgufModel

Settings = dict[str, Any]

# The converter stores these settings as tensors. Each divides the frequency of a pair of RoPE.
ROPE_TENSORS = _FACTORS, _SHORT_FACTORS, _LONG_FACTORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
# Keys that change no logit where nothing reads them. Dense Granite 4 has those of Mamba layers, and no such layer.
_HARMLESS = ("vocab_size", "tensor_data_layout", "ssm.", "rope.scaling.finetuned", "rope.scaling.original_context")


class _Keys:
    """The keys of the model's architecture, without its name in front. Knows which ones nobody has read."""

    def __init__(self, model: GgufModel, architecture: str) -> None:
        self.model, self._prefix = model, f"{architecture}."
        self._read: set[str] = set()
        self.layers = self.size("block_count")
        if self.layers > len(model.tensors):
            raise StartupError(f"{model.name} has {self.layers} layers, but only {len(model.tensors)} tensors")

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        self._read.add(key)
        return self.model.get(self._prefix + key, kind, default)

    def size(self, key: str, default: Any = REQUIRED) -> int:
        """A positive number, which a file may repeat for each layer."""
        value = self.get(key, object, default)
        first, *others = value if isinstance(value, list) and value else [value]
        if not isinstance(first, int) or first <= 0 or any(other != first for other in others):
            raise self.refusal(key)
        return first

    def pattern(self, key: str, period: int) -> list[bool]:
        """A switch for each layer. Unless the file lists them, the last of every `period` is off."""
        value = self.get(key, object, period)
        if isinstance(value, int) and value > 0:
            return [(layer + 1) % value != 0 for layer in range(self.layers)]
        if not isinstance(value, list) or len(value) != self.layers:
            raise self.refusal(key)
        return list(map(bool, value))

    def require(self, key: str, value: object) -> None:
        """Refuses any other value, if the key is there."""
        if self.get(key, object, value) != value:
            raise self.refusal(key)

    def refuse_unread(self) -> None:
        """Refuses a key that switches on something that no family computes, such as experts."""
        for full_key, value in self.model.metadata.items():
            key = full_key.removeprefix(self._prefix)
            if key != full_key and value and key not in self._read and not key.startswith(_HARMLESS):
                raise self.refusal(key)

    def refusal(self, key: str) -> StartupError:
        setting = f"{self._prefix + key!r} to {self.model.metadata.get(self._prefix + key)!r:.60}"
        return StartupError(f"{self.model.name} sets {setting}, which is not supported")


def _decoder(keys: _Keys, partly_rotary: bool = False) -> Settings:
    """What all families with RoPE have in common."""
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", width // heads)
    keys.require("attention.value_length", head_size)
    if not partly_rotary:
        keys.require("rope.dimension_count", head_size)
    rotary_width = keys.size("rope.dimension_count", head_size)
    share = {"partial_rotary_factor": rotary_width / head_size} if partly_rotary else {}
    return {
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys.size("context_length"),
        "hidden_size": width,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _plain_rope(keys, "rope.freq_base") | _rope_scaling(keys, rotary_width // 2) | share,
    }


def _plain_rope(keys: _Keys, base_key: str) -> Settings:
    return {"rope_type": "default", "rope_theta": float(keys.get(base_key, float, 10_000))}


def _rope_scaling(keys: _Keys, pairs: int) -> Settings:
    model, context = keys.model, keys.size("context_length")
    factor = keys.get("rope.scaling.factor", float, 0) or keys.get("rope.scale_linear", float, 0) or 1.0
    kind = keys.get("rope.scaling.type", str, "linear")
    is_unscaled = kind == "none" or (kind == "linear" and factor == 1)
    original_context = keys.get("rope.scaling.original_context_length", int, 0) or context
    if _FACTORS in model.tensors and is_unscaled and _LONG_FACTORS not in model.tensors:
        # Of Llama 3's scaling only the factors are left. 'longrope' is the one type that takes them as they are.
        factors = model.vector(_FACTORS, pairs)
        return _longrope(factors, factors, context, context, gain=1.0)
    if _FACTORS not in model.tensors and _LONG_FACTORS in model.tensors and (is_unscaled or kind == "longrope"):
        short, long = model.vector(_SHORT_FACTORS, pairs), model.vector(_LONG_FACTORS, pairs)
        return _longrope(short, long, original_context, context, keys.get("rope.scaling.attn_factor", float, None))
    if any(name in model.tensors for name in ROPE_TENSORS):
        raise StartupError(f"{model.name} scales RoPE in two ways at once, which is not supported")
    if is_unscaled:
        return {}
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise keys.refusal("rope.scaling.type")
    # yarn_attn_factor stays unread and so is refused: the converter writes two settings of different meaning to it.
    keys.require("rope.scaling.yarn_ext_factor", 1)
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": original_context,
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", float, 32.0),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", float, 1.0),
        "truncate": keys.get("rope.scaling.yarn_truncate", bool, True),
    }


def _longrope(short: list[float], long: list[float], original: int, context: int, gain: float | None) -> Settings:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "factor": context / original,
        "attention_factor": gain,
    }


def _windows(keys: _Keys, period: int, default_window: int = 0) -> Settings:
    window = keys.get("attention.sliding_window", int, default_window)
    slides = keys.pattern("attention.sliding_window_pattern", period)
    layer_types = ["sliding_attention" if window and switch else "full_attention" for switch in slides]
    return {"sliding_window": window or None, "layer_types": layer_types}


def _llama(keys: _Keys) -> Settings:
    tensors = keys.model.tensors
    biases = {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}
    return _decoder(keys) | biases


def _smollm3(keys: _Keys) -> Settings:
    return _llama(keys) | {"no_rope_layers": list(map(int, keys.pattern("attention.rope_pattern", 4)))}


def _granite(keys: _Keys) -> Settings:
    """Dense Granite 4 is stored as Granite 3, with its one matrix for gate and up cut in two."""
    keys.require("rope.scaling.finetuned", True)  # Here it is the switch for RoPE.
    settings = _llama(keys)
    return settings | {
        "intermediate_size": keys.get("expert_shared_feed_forward_length", int, 0) or settings["intermediate_size"],
        "attention_multiplier": keys.get("attention.scale", float, settings["head_dim"] ** -0.5),
        "embedding_multiplier": keys.get("embedding_scale", float, 1.0),
        "residual_multiplier": keys.get("residual_scale", float, 1.0),
        "logits_scaling": keys.get("logit_scale", float, 1.0),
    }


def _granite_moe(keys: _Keys) -> Settings:
    experts = {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}
    return _granite(keys) | experts


def _gemma(keys: _Keys, layers_of_27b: int) -> Settings:
    """The file lacks the scale of the scores. It follows the head's size in all models but those of 27B."""
    settings = _decoder(keys)
    is_27b = keys.layers == layers_of_27b
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"]
    cap = keys.get("final_logit_softcapping", float, 0) or None
    return settings | {"query_pre_attn_scalar": scalar, "final_logit_softcapping": cap}


def _gemma2(keys: _Keys) -> Settings:
    cap = keys.get("attn_logit_softcapping", float, 50.0)
    return _gemma(keys, 46) | _windows(keys, 2, default_window=4096) | {"attn_logit_softcapping": cap}


def _gemma3(keys: _Keys) -> Settings:
    settings = _gemma(keys, 62) | _windows(keys, 6)
    ropes = {"full_attention": settings["rope_parameters"]}
    ropes["sliding_attention"] = _plain_rope(keys, "rope.freq_base_swa")
    # transformers makes the mask of a window even where no layer has one.
    return settings | {
        "rope_parameters": ropes,
        "sliding_window": settings["sliding_window"] or keys.size("context_length"),
    }


def _exaone4(keys: _Keys) -> Settings:
    return _decoder(keys) | _windows(keys, 4)


def _phi3(keys: _Keys) -> Settings:
    settings = _decoder(keys, partly_rotary=True)
    original = settings["rope_parameters"].get("original_max_position_embeddings", keys.size("context_length"))
    window = keys.get("attention.sliding_window", int, 0) or None
    return settings | {"sliding_window": window, "original_max_position_embeddings": original}


def _gpt2(keys: _Keys) -> Settings:
    return {
        "n_layer": keys.layers,
        "n_positions": keys.size("context_length"),
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_head": keys.size("attention.head_count"),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }


class _Architecture(NamedTuple):
    model_type: str
    settings: Callable[[_Keys], Settings]


# By `general.architecture`. Mistral is stored as 'llama', and the text part of Mistral Small 3 is a Llama too.
_ARCHITECTURES = {
    "exaone4": _Architecture("exaone4", _exaone4),
    "gemma2": _Architecture("gemma2", _gemma2),
    "gemma3": _Architecture("gemma3_text", _gemma3),
    "gpt2": _Architecture("gpt2", _gpt2),
    "granite": _Architecture("granite", _granite),
    "granitemoe": _Architecture("granitemoe", _granite_moe),
    "llama": _Architecture("llama", _llama),
    "mistral3": _Architecture("llama", _llama),
    "phi3": _Architecture("phi3", _phi3),
    "qwen2": _Architecture("qwen2", _decoder),
    "qwen3": _Architecture("qwen3", _llama),
    "smollm3": _Architecture("smollm3", _smollm3),
}


def read_settings(model: GgufModel) -> Settings:
    """The arguments of transformers' `AutoConfig.for_model`. Refuses a model that no family computes rightly."""
    if (kind := model.get("general.type", str, "model")) != "model":
        raise StartupError(f"{model.name} is a GGUF file of the type {kind!r}, and not a model")
    if (name := model.get("general.architecture", str)) not in _ARCHITECTURES:
        raise StartupError(
            f"{model.name} has the architecture {name!r}; in GGUF, supported are {', '.join(_ARCHITECTURES)}"
        )
    if not (embedding := model.tensors.get("token_embd.weight")):
        raise StartupError(f"{model.name} lacks the weight token_embd.weight")
    architecture, keys = _ARCHITECTURES[name], _Keys(model, name)
    keys.require("attention.causal", True)
    settings = architecture.settings(keys)
    keys.refuse_unread()
    return settings | {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in model.tensors,
        # transformers' defaults for these may lie outside the vocabulary. The tokenizer has the true ones.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
