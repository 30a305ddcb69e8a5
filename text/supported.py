"""Which models can be served, as far as config.json tells.

So a model is refused before its weights are downloaded or Ray starts. For a model of a family, that takes neither torch
nor transformers. text/generic.py judges the others.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from foredraft.decoding.errors import StartupError
from foredraft.text import generic
from foredraft.text.quantization_config import read_schemes

Settings = Mapping[str, Any]  # A config, as its file has it or with transformers' defaults filled in.

# By `model_type`, the module and the function in models/families that compute it.
FAMILIES = {
    "exaone4": "exaone4:exaone4",
    "gemma2": "gemma:gemma2",
    "gemma3_text": "gemma:gemma3",
    "gpt2": "gpt2:gpt2",
    "granite": "granite:granite",
    "granitemoehybrid": "granite:granite_hybrid",
    "llama": "llama:llama",
    "ministral": "mistral:mistral",
    "mistral": "mistral:mistral",
    "phi3": "phi3:phi3",
    "qwen2": "qwen:qwen2",
    "qwen3": "qwen:qwen3",
    "smollm3": "smollm3:smollm3",
}
# Models that also read images. Their `text_config` is of a family above, and that part is served.
MULTIMODAL = ("gemma3", "mistral3")

_SPECULATORS = ("dflash", "dflash2")
_LAYER_TYPES = ("full_attention", "sliding_attention", "attention")  # The last is an older name of the first.
# transformers lets two of these follow the longest text in the batch. 'dynamic' does so only beyond
# max_position_embeddings, which no request reaches. 'longrope' follows the served context here.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


def drafts_blocks(settings: Settings) -> bool:
    """Whether this is a block drafter. It has no tokenizer: it writes the ids of the target that it was trained for."""
    named = any(str(architecture).startswith("DFlash") for architecture in settings.get("architectures") or ())
    return named or "dflash_config" in settings or "speculators_model_type" in settings


def check_block_drafter(name: str, settings: Settings) -> None:
    """Refuses another kind of speculator, or quantised weights."""
    if (kind := settings.get("speculators_model_type", "dflash")) not in _SPECULATORS:
        raise StartupError(f"{name} is a speculator of the type {kind!r}; supported are {' and '.join(_SPECULATORS)}")
    if settings.get("quantization_config"):
        raise StartupError(f"{name} sets quantization_config, but a block drafter must be unquantised")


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
        check_options(name, text)


def check_block_target(name: str, settings: Settings) -> None:
    """Refuses a block drafter's target if it has no program, whose layers that drafter would tap."""
    if not has_family(settings):
        raise StartupError(f"a block drafter needs a target with a family in Foredraft, and {name} has none")


def check_options(name: str, settings: Settings) -> None:
    """Refuses the options that transformers obeys and no family or reader of weights does."""
    read_schemes(name, settings)
    for option in ("use_bidirectional_attention", "add_cross_attention"):
        if settings.get(option):
            raise StartupError(f"{name} sets {option}, but only causal decoders are supported")
    if not settings.get("is_causal", True):
        raise StartupError(f"{name} turns is_causal off, but only causal decoders are supported")
    if settings.get("model_type") == "granitemoehybrid" and settings.get("num_local_experts"):
        raise StartupError(f"{name} sets num_local_experts, and experts are not supported: take a dense model")
    for kind in settings.get("layer_types") or ():
        if kind not in _LAYER_TYPES:
            raise StartupError(f"{name} has layers of type {kind!r}; supported are full and sliding attention")
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    for kind in _rope_types(rope):
        is_older_longrope = kind == "su" and settings.get("model_type") == "phi3"
        if kind not in _ROPE_TYPES and not is_older_longrope:
            raise StartupError(f"{name} uses {kind!r} RoPE scaling; supported are {', '.join(_ROPE_TYPES)}")


def _rope_types(rope: object) -> Iterator[str]:
    """The scalings in one set of RoPE's parameters, or in a set for each type of layer."""
    if isinstance(rope, Mapping):
        yield rope.get("rope_type") or rope.get("type") or "default"
        for of_layer_type in rope.values():
            yield from _rope_types(of_layer_type)
