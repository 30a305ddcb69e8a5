"""The ranges of a config's numbers. A weight's shape checks most sizes, but these are used before one is read."""

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from foredraft.decoding.errors import StartupError


class _Range(NamedTuple):
    least: float
    most: float
    whole: bool = True

    def holds(self, value: object) -> bool:
        if isinstance(value, int) or (isinstance(value, float) and not self.whole):
            return self.least <= value <= self.most
        return False


_RANGES = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_attention_heads", "n_head"), _Range(1, 4096)),
    **dict.fromkeys(("head_dim", "global_head_dim"), _Range(0, 4096)),
    **dict.fromkeys(("hidden_size", "n_embd"), _Range(1, 2**20)),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), _Range(0, 2**16)),
    # RoPE takes positions as float32, which cannot tell larger ones apart.
    **dict.fromkeys(("max_position_embeddings", "n_positions"), _Range(1, 2**24)),
    **dict.fromkeys(("rope_theta", "query_pre_attn_scalar"), _Range(1e-9, 1e38, whole=False)),
    "partial_rotary_factor": _Range(0, 1, whole=False),
    "sliding_window": _Range(-1, 2**63 - 1),
}
_NESTED = ("rope_parameters", "rope_scaling", "per_layer_config")  # Their values may be sections too, by layer.


def check_ranges(name: str, settings: Mapping[str, Any]) -> None:
    """Refuses a number that no model has, before it can take all memory or fail without a name."""
    _check_section(name, settings, is_nested=False)
    width = settings.get("hidden_size") or settings.get("n_embd") or inf
    heads = settings.get("num_attention_heads") or settings.get("n_head") or 1
    if heads > width and not settings.get("head_dim"):
        raise StartupError(f"{name} has {heads} heads of attention in a width of {width}")
    switches, layers = settings.get("no_rope_layers"), settings.get("num_hidden_layers") or 0
    if isinstance(switches, list) and len(switches) < layers:
        raise StartupError(f"{name} has {layers} layers, but its no_rope_layers lists only {len(switches)}")


def _check_section(name: str, section: Mapping[str, Any], is_nested: bool) -> None:
    for key, value in section.items():
        if (allowed := _RANGES.get(key)) and value is not None and not allowed.holds(value):
            kind = "whole numbers" if allowed.whole else "numbers"
            supported = f"{kind} from {allowed.least} to {allowed.most}"
            raise StartupError(f"{name} sets {key} to {value!r}; supported are {supported}")
        if isinstance(value, Mapping) and (is_nested or key in _NESTED):
            _check_section(name, value, is_nested=True)
