"""Which models can be served, as far as config.json tells.

So a model is refused before its weights are downloaded or Ray starts. For a model of a family, that takes neither torch
nor transformers. `generic.py` judges the others.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from foredraft.decoding.errors import StartupError
from foredraft.text.configs import generic
from foredraft.text.configs.quantization import read_schemes
from foredraft.text.configs.ranges import check_ranges

Settings = Mapping[str, Any]  # A config, as its file has it or with transformers' defaults filled in.

# By `model_type`, the module and the function in models/families that compute it.
FAMILIES = {
    "exaone4": "exaone4:exaone4",
    "gemma2": "gemma:gemma2",
    "gemma3_text": "gemma:gemma3",
    "gemma4_text": "gemma4:gemma4",
    "gemma4_unified_text": "gemma4:gemma4",
    "glm4_moe": "glm4_moe:glm4_moe",
    "gpt2": "gpt2:gpt2",
    "gpt_oss": "gpt_oss:gpt_oss",
    "granite": "granite:granite",
    "granitemoe": "granite:granite_moe",
    "granitemoehybrid": "granite:granite_hybrid",
    "lfm2": "lfm2:lfm2",
    "lfm2_moe": "lfm2:lfm2_moe",
    "llama": "llama:llama",
    "ministral": "mistral:mistral",
    "mistral": "mistral:mistral",
    "mixtral": "mistral:mixtral",
    "nemotron_h": "nemotron_h:nemotron_h",
    "phi3": "phi3:phi3",
    "qwen2": "qwen:qwen2",
    "qwen3": "qwen:qwen3",
    "qwen3_5_moe_text": "qwen_hybrid:qwen3_5_moe",
    "qwen3_5_text": "qwen_hybrid:qwen3_5",
    "qwen3_moe": "qwen:qwen3_moe",
    "qwen3_next": "qwen_hybrid:qwen3_next",
    "smollm3": "smollm3:smollm3",
}
# Models that also read images. Their `text_config` is of a family above, and that part is served.
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")

_GEMMA4 = ("gemma4_text", "gemma4_unified_text")
_OLDER_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}
# By `model_type`, the layers that a hybrid has beside full attention. Any other family may have sliding attention.
_HYBRID_LAYERS = {
    "granitemoehybrid": ("linear_attention",),
    "lfm2": ("conv",),
    "lfm2_moe": ("conv",),
    "nemotron_h": ("linear_attention", "mlp", "moe"),
    "qwen3_5_moe_text": ("linear_attention",),
    "qwen3_5_text": ("linear_attention",),
    "qwen3_next": ("linear_attention",),
}
# transformers lets two of these follow the longest text in the batch. 'dynamic' does so only beyond
# max_position_embeddings, which no request reaches. 'longrope' follows the served context here.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


def has_family(settings: Settings) -> bool:
    """Whether a family computes the model's text part. Any other model can only run on transformers' layers."""
    model_type, text = settings.get("model_type"), settings.get("text_config")
    if model_type in MULTIMODAL:  # With no type of its own, the text part gets one from transformers that has a family.
        return not isinstance(text, Mapping) or "model_type" not in text or text["model_type"] in FAMILIES
    return model_type in FAMILIES


def check_model(name: str, settings: Settings) -> None:
    """Refuses a model whose text part neither a family nor transformers' layers can compute rightly."""
    if not has_family(settings):
        generic.check_model(name, settings)
        return
    check_options(name, settings)
    if settings["model_type"] in MULTIMODAL and isinstance(text := settings.get("text_config"), Mapping):
        check_options(name, {"model_type": f"{settings['model_type']}_text", **text})  # As transformers names it.


def check_tappable(name: str, settings: Settings) -> None:
    """Refuses the target of a drafter that reads features if it has no program, whose layers could be tapped."""
    if not has_family(settings):
        reader = "a drafter that reads hidden states"
        raise StartupError(f"{reader} needs a target with a family in Foredraft, and {name} has none")


def check_options(name: str, settings: Settings) -> None:
    """Refuses the options that transformers obeys and no family or reader of weights does."""
    read_schemes(name, settings)
    check_ranges(name, settings)
    is_gemma4 = settings.get("model_type") in _GEMMA4
    for option in ("use_bidirectional_attention", "add_cross_attention"):
        is_only_within_images = is_gemma4 and settings.get(option) == "vision"
        if settings.get(option) and not is_only_within_images:
            raise StartupError(f"{name} sets {option}, but only causal decoders are supported")
    if not settings.get("is_causal", True):
        raise StartupError(f"{name} turns is_causal off, but only causal decoders are supported")
    _check_layers(name, settings)
    if is_gemma4:
        _check_gemma4(name, settings)
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    for kind in _rope_types(rope):
        is_older_longrope = kind == "su" and settings.get("model_type") == "phi3"
        if kind not in _ROPE_TYPES and not is_older_longrope and not (is_gemma4 and kind == "proportional"):
            raise StartupError(f"{name} uses {kind!r} RoPE scaling; supported are {', '.join(_ROPE_TYPES)}")


def _check_layers(name: str, settings: Settings) -> None:
    family = str(settings.get("model_type"))
    listed = settings.get("layers_block_type") if family == "nemotron_h" else settings.get("layer_types")
    kinds = {str(kind): _OLDER_LAYER_TYPES.get(str(kind), kind) for kind in listed or ()}
    supported = ["full_attention", *_HYBRID_LAYERS.get(family, ["sliding_attention"])]
    for spelling, kind in kinds.items():
        if kind not in supported:
            raise StartupError(f"{name} has layers of type {spelling!r}; supported are {', '.join(supported)}")
    if kinds and family in _HYBRID_LAYERS and "full_attention" not in kinds.values():
        raise StartupError(f"{name} has no layer of attention, and a model needs at least one")


def _check_gemma4(name: str, settings: Settings) -> None:
    if (shared := settings.get("num_kv_shared_layers")) and shared == settings.get("num_hidden_layers"):
        raise StartupError(f"{name} sets num_kv_shared_layers to all layers, so it can only run beside another model")
    rows, tokens = settings.get("vocab_size_per_layer_input"), settings.get("vocab_size")
    if settings.get("hidden_size_per_layer_input") != 0 and rows and tokens and rows < tokens:
        raise StartupError(f"{name} has a vocab_size_per_layer_input of {rows}, too few for its {tokens} tokens")


def _rope_types(rope: object) -> Iterator[str]:
    """The scalings in one set of RoPE's parameters, or in a set for each type of layer."""
    if isinstance(rope, Mapping):
        yield rope.get("rope_type") or rope.get("type") or "default"
        for of_layer_type in rope.values():
            yield from _rope_types(of_layer_type)
