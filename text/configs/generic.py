"""Which models with no family can run on transformers' own layers, as far as config.json tells.

Only transformers knows its architectures and their defaults. It takes seconds to import, so that is left until a model
turns out to have no family. What a config cannot tell is found by models/generic/check.py.
"""

import json
import sys
from collections.abc import Mapping
from typing import Any

from foredraft.decoding.errors import StartupError, first_line

Settings = Mapping[str, Any]

# The server's options that need a family's program or our kernels, each with the values that do not.
_OPTIONS: dict[str, tuple[object, ...]] = {
    "tensor_parallel": (1,),
    "quantization": ("none",),
    "kv_cache_dtype": ("auto",),
    "kernels": ("invariant", "vendor"),
    "allow_fallback": (True,),
}
# Layers whose only state is a key and a value for each position, and which choose among them by position alone.
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "attention")


def refusal(name: str, cause: str) -> StartupError:
    return StartupError(f"{name} has no family in Foredraft, and cannot run on transformers' layers: {cause}")


def check_server_options(name: str, options: Settings) -> None:
    """Refuses those of the server's options that such a target cannot honour."""
    for option, allowed in _OPTIONS.items():
        if (value := options.get(option, allowed[0])) not in allowed:
            told = "off" if value is False else repr(value)
            raise StartupError(f"{option} is {told}, but that needs a family in Foredraft, and {name} has none")


def check_model(name: str, settings: Settings) -> None:
    """Refuses a model that is not a causal decoder with ordinary attention, in code that transformers has."""
    import transformers

    _check_code(name, settings)
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(_decoded(settings))
        cause = _obstacle(config)
    except Exception as error:  # Each config has validators of its own.
        raise refusal(name, f"transformers rejects its config ({first_line(error)})") from error
    if cause:
        raise refusal(name, cause)


def auto_class(config: Any) -> Any:
    """The class of transformers that loads this config's model with its head, or None if it writes no text."""
    import transformers

    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return None


def _check_code(name: str, settings: Settings) -> None:
    """Refuses an architecture that transformers lacks. A checkpoint's own variant may borrow a known `model_type`."""
    import transformers

    model_type = settings.get("model_type")
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    lacked = f"which transformers {transformers.__version__} lacks"
    if settings.get("auto_map"):
        known = {each.casefold() for each in dir(transformers)}
        foreign = [each for each in settings.get("architectures") or () if str(each).casefold() not in known]
        if foreign or not is_known:
            needed = f"it needs its own code for {(foreign or [model_type])[0]!r}, {lacked}"
            raise refusal(name, f"{needed}, and remote code is never run")
    if not is_known:
        raise refusal(name, f"it has the architecture {model_type!r}, {lacked}")


def _decoded(settings: Settings) -> dict[str, Any]:
    """A copy, with numbers for the objects in which transformers saves those that JSON lacks, such as infinity."""
    return json.loads(json.dumps(settings), object_hook=lambda it: float(it["__float__"]) if "__float__" in it else it)


def _obstacle(config: Any) -> str | None:
    """What rules out a model, in a config with transformers' defaults filled in."""
    import transformers

    kind = repr(config.model_type)
    if config.is_encoder_decoder:
        return f"{kind} is an encoder-decoder"
    text = config.get_text_config()
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(text, "is_decoder", False):
        return f"{kind} is an encoder"
    if not auto_class(config):
        return f"{kind} is not a causal language model"
    if any(getattr(part, "quantization_config", None) for part in (config, text)):
        return "it sets quantization_config, and only a family reads quantised weights"
    for option in ("use_bidirectional_attention", "prefix_lm", "add_cross_attention"):
        if getattr(text, option, None):
            return f"it sets {option}, but only causal decoders are supported"
    if not getattr(text, "is_causal", True):
        return "it turns is_causal off, but only causal decoders are supported"
    if getattr(text, "alibi", False):
        return "it sets alibi, a bias that transformers adds to the mask of a whole text"
    for layer in getattr(text, "layer_types", None) or ():
        if layer not in _LAYER_TYPES:
            return f"{kind} has layers of type {layer!r}, whose state cannot be paged and rolled back"
    decoder = transformers.MODEL_MAPPING.get(type(text), None)
    if isinstance(decoder, type) and not hasattr(sys.modules[decoder.__module__], "eager_attention_forward"):
        return f"{text.model_type!r} does not go through transformers' attention interface, where the pages come in"
    if not isinstance(positions := getattr(text, "max_position_embeddings", None), int) or positions < 1:
        return "its config has no max_position_embeddings"
    return None
