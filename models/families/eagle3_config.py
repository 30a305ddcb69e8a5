"""An EAGLE-3 head's settings, from either layout of checkpoint, and whether they fit a target."""

from dataclasses import dataclass
from typing import Any

import transformers

from foredraft.decoding.errors import StartupError
from foredraft.models.families.blocks import Config
from foredraft.text.configs.supported import check_options

_LAYER_TYPES = ("llama", "qwen3")
_TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Eagle3Config:
    layer: Config  # transformers' config of the head's own layers.
    draft_vocab_size: int
    target_hidden_size: int
    # The target's layers whose outputs are read, from 0, or None if it reads only what the final norm gives.
    taps: tuple[int, ...] | None
    norm_before_fc: bool  # Whether the tapped outputs are normed together,
    fc_norm: bool  # or each for itself.
    norm_before_residual: bool  # Whether the stream begins with the normed feature, rather than the raw one.
    norm_output: bool  # Whether the next row's feature is taken after the final norm.
    logit_scale: float


def read_config(name: str, settings: dict[str, Any], target: Config) -> Eagle3Config:
    """The head's settings.

    Refuses a head that does not fit `target`, which is transformers' config of the target's text part.
    """
    own = {key: value for key, value in (settings | (settings.get("eagle_config") or {})).items() if value is not None}
    is_speculators = "speculators_model_type" in own
    if is_speculators and "transformer_layer_config" not in own:
        raise StartupError(f"the config of the EAGLE-3 head {name} has no transformer_layer_config")
    layer = _layer(name, {"model_type": "qwen3"} | own["transformer_layer_config"] if is_speculators else settings)
    config = Eagle3Config(
        layer,
        draft_vocab_size=own.get("draft_vocab_size", layer.vocab_size),
        target_hidden_size=own.get("target_hidden_size", layer.hidden_size),
        taps=_taps(own, target.num_hidden_layers, is_speculators) if own.get("use_aux_hidden_state", True) else None,
        norm_before_fc=own.get("norm_before_fc", False),
        fc_norm=own.get("fc_norm", False),
        norm_before_residual=own.get("norm_before_residual", False),
        norm_output=own.get("norm_output", False),
        logit_scale=own.get("logit_scale", 1.0),
    )
    if config.norm_before_fc and config.fc_norm:
        raise StartupError(f"{name} sets both norm_before_fc and fc_norm, but a head has at most one of those norms")
    if reason := _misfit(config, target):
        raise StartupError(f"the EAGLE-3 head {name} does not fit the target: {reason}")
    return config


def _layer(name: str, settings: dict[str, Any]) -> Config:
    settings = {"model_type": "llama"} | settings
    if (kind := settings["model_type"]) not in _LAYER_TYPES:
        raise StartupError(
            f"{name} has layers of the type {kind!r}; in a head, supported are {', '.join(_LAYER_TYPES)}"
        )
    rope = settings.get("rope_parameters") or {}
    if "sliding_attention" in rope:  # Of a target's tables for each type of layer, speculators trains with this one.
        settings["rope_parameters"] = rope["sliding_attention"]
    layer = transformers.AutoConfig.for_model(**settings)
    check_options(name, layer.to_dict())
    if layer.num_hidden_layers < 1:
        raise StartupError(f"{name} has no layers")
    return layer


def _taps(own: dict[str, Any], layers: int, is_speculators: bool) -> tuple[int, ...]:
    """The target's layers whose outputs are read, from 0.

    A config counts the embedding as 0, and so names the layer whose input is read. Some trainers of the original layout
    name the layer whose output is read, and nothing says which. Their default begins at 1 and the others' at 2, by
    which SGLang tells them apart too.
    """
    if not (named := own.get(_TAPS)):
        return 1, layers // 2 - 1, layers - 4
    names_outputs = not is_speculators and named[0] == 1
    return tuple(number if names_outputs else number - 1 for number in named)


def _misfit(config: Eagle3Config, target: Config) -> str | None:
    layers, vocab_size = target.num_hidden_layers, config.layer.vocab_size
    width = config.target_hidden_size if config.taps else config.layer.hidden_size
    if width != target.hidden_size:
        return f"it reads hidden states of width {width}, and the target's have {target.hidden_size}"
    if config.taps and not all(0 <= tap < layers for tap in config.taps):
        return f"it reads the outputs of the layers {list(config.taps)}, and the target has 0 to {layers - 1}"
    if vocab_size != target.vocab_size:
        return f"it was made for a vocabulary of {vocab_size} tokens, and the target has {target.vocab_size}"
    return None
