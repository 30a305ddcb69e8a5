"""What the config of a LoRA adapter in PEFT's format asks for."""

import math
import sys
from typing import Any

import regex

from foredraft.decoding.errors import StartupError
from foredraft.text.configs.module_patterns import ModulePattern

_OBEYED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
# The adapter's tensors show which modules it changes, and the model which of them are stored transposed.
_SHOWN_BY_THE_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("modules_to_save", "bias", "ensure_weight_tying"),
}
_OF_NO_EFFECT = {
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "eva_config", "loftq_config", "corda_config", "runtime_config"),
    *("megatron_core", "qalora_group_size"),  # PEFT writes these two even when their features are off.
}
# The others, such as PiSSA, take their start out of the base weights, which PEFT then changes at each load.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
MERGE_IT = "merge it with PEFT's merge_and_unload, and serve the result"


class LoraSettings:
    """An adapter's config. Any option that is on and not known to be harmless is refused, PEFT's future ones too."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        if (kind := settings.get("peft_type")) != "LORA":
            raise StartupError(f"adapter {name!r} has the peft_type {kind!r}, and only LORA is applied")
        for option in sorted(settings.keys() - _OBEYED - _SHOWN_BY_THE_TENSORS - _OF_NO_EFFECT):
            if settings[option]:
                raise StartupError(f"adapter {name!r} sets {option}, which is not applied: {MERGE_IT}")
        if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
            changes = f"has the init_lora_weights {start!r}, which may change the base weights too"
            raise StartupError(f"adapter {name!r} {changes}: {MERGE_IT}")
        self._is_rank_stabilized = bool(settings.get("use_rslora"))
        self._ranks = _by_pattern(name, settings, "r", "rank_pattern")
        self._alphas = _by_pattern(name, settings, "lora_alpha", "alpha_pattern")

    def rank(self, module: str) -> float:
        return _first_match(self._ranks, module)

    def scale(self, module: str) -> float:
        """What multiplies the product of the module's two factors."""
        rank = self.rank(module)
        return _first_match(self._alphas, module) / (math.sqrt(rank) if self._is_rank_stabilized else rank)


def _by_pattern(name: str, settings: dict[str, Any], default: str, patterns: str) -> list[tuple[ModulePattern, float]]:
    """Numbers by the end of a module's name, in the order in which they are tried. The default matches every name."""
    try:
        numbers = [*(settings.get(patterns) or {}).items(), (".*", settings.get(default, 8))]
        rules = [(ModulePattern(rf"(.*\.)?({pattern})\Z"), number) for pattern, number in numbers]
    except (AttributeError, regex.error):
        raise StartupError(f"the {patterns} of adapter {name!r} does not map regular expressions to numbers") from None
    if not all(type(number) in (int, float) and abs(number) <= sys.float_info.max for _, number in rules):
        raise StartupError(f"the {default} or {patterns} of adapter {name!r} holds something other than a number")
    return rules


def _first_match(rules: list[tuple[ModulePattern, float]], module: str) -> float:
    return next(number for pattern, number in rules if pattern.matches(module))
