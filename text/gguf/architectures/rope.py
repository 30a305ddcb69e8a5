"""RoPE's parameters, from a model's keys and from the tensors in which the converter stores some of them."""

import math

from foredraft.decoding.errors import StartupError
from foredraft.text.gguf.architectures.keys import Keys, Settings

# Each has a number for each pair of RoPE, which divides its frequency.
ROPE_TENSORS = _FACTORS, _SHORT_FACTORS, _LONG_FACTORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_NEVER_TURNS = 1e29  # A factor from here on stands for a frequency of 0.


def scaled_rope(keys: Keys, head_size: int, is_partial: bool = False, truncates: bool = True) -> Settings:
    """RoPE with any scaling. It turns all of a head, unless it `is_partial`.

    `truncates` says whether YaRN rounds the ends of its ramp, for a file that does not.
    """
    if not is_partial:
        keys.require("rope.dimension_count", head_size)
    width = keys.size("rope.dimension_count", head_size)
    share = {"partial_rotary_factor": _share(width, head_size)} if is_partial else {}
    return plain_rope(keys, "rope.freq_base") | _scaling(keys, width // 2, truncates) | share


def proportional_rope(keys: Keys, head_size: int) -> Settings:
    """Gemma 4's RoPE. Its factors are 1 for the pairs that turn, and huge for those after them."""
    keys.require("rope.dimension_count", head_size)
    factors = keys.model.vector(_FACTORS, head_size // 2)
    turning = factors.count(1.0)
    if not all(factor >= _NEVER_TURNS for factor in factors[turning:]):
        raise StartupError(f"{keys.model.name} scales RoPE by its {_FACTORS}, which is not supported for Gemma 4")
    share = _share(turning, len(factors))
    return plain_rope(keys, "rope.freq_base") | {"rope_type": "proportional", "partial_rotary_factor": share}


def plain_rope(keys: Keys, base_key: str) -> Settings:
    return {"rope_type": "default", "rope_theta": float(keys.get(base_key, float, 10_000))}


def _scaling(keys: Keys, pairs: int, truncates: bool) -> Settings:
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
        "truncate": keys.get("rope.scaling.yarn_truncate", bool, truncates),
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


def _share(part: int, whole: int) -> float:
    """The share that gives `part` again when transformers multiplies it by `whole` and rounds down."""
    share = part / whole
    return share if share * whole >= part else math.nextafter(share, 1)
