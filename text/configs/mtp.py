"""Whether a target has an MTP head in its own files. The names of its tensors tell, so this needs no torch."""

import re
from collections.abc import Iterable

from foredraft.decoding.errors import StartupError
from foredraft.text.configs.supported import MULTIMODAL, Settings

# By the `model_type` of a target's text part, the module and the function in models/families that compute its head.
FAMILIES = {
    "glm4_moe": "glm4_moe:glm4_moe_mtp",
    "qwen3_5_moe_text": "qwen_hybrid:qwen_mtp",
    "qwen3_5_text": "qwen_hybrid:qwen_mtp",
    "qwen3_next": "qwen_hybrid:qwen_mtp",
}
# The matrix that joins a token and a feature. A config cannot be asked: it announces a head that a quantiser dropped.
_PROJECTION = re.compile(r"(^|\.)(mtp\.fc|eh_proj)\.")


def has_head(settings: Settings, tensor_names: Iterable[str]) -> bool:
    """Whether the model has a head that can be served."""
    return _text_type(settings) in FAMILIES and any(map(_PROJECTION.search, tensor_names))


def require_family(name: str, settings: Settings) -> None:
    """Refuses a target whose config shows that it has no head that can be served."""
    if (kind := _text_type(settings)) not in FAMILIES:
        known = "Qwen3.5 and later, Qwen3-Next and GLM-4.5 to 4.7"
        raise StartupError(f"the drafter is 'mtp', but {name} is of the type {kind!r}, and only {known} can take that")


def require_head(name: str, settings: Settings, tensor_names: Iterable[str]) -> None:
    require_family(name, settings)
    if not has_head(settings, tensor_names):
        cure = "some conversions leave it out, so take another copy of the model, or another drafter"
        raise StartupError(f"the drafter is 'mtp', but the files of {name} hold no MTP head: {cure}")


def _text_type(settings: Settings) -> str:
    kind = settings.get("model_type")
    return f"{kind}_text" if kind in MULTIMODAL and f"{kind}_text" in FAMILIES else str(kind)
