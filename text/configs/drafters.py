"""What kind of drafter a config.json describes, and whether it can be served. It needs neither torch nor weights."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from foredraft.decoding.errors import StartupError

MTP_DRAFTER = "mtp"  # The drafter's name that stands for the head in the target's own files.


class Kind(Enum):
    """Each value is what a message calls it. All but `MODEL` write the ids of the target that they were made for."""

    MODEL = "a language model"
    BLOCK = "a block drafter"  # DFlash, DFlash2 and DSpark.
    D3D = "a D3D drafter"
    EAGLE3 = "an EAGLE-3 head"
    MTP = "an MTP head"  # In the target's own files.

    @property
    def reads_features(self) -> bool:
        """Whether it needs the target's hidden states."""
        return self in (Kind.BLOCK, Kind.EAGLE3, Kind.MTP)


_SPECULATORS = {"dflash": Kind.BLOCK, "dflash2": Kind.BLOCK, "dspark": Kind.BLOCK, "eagle3": Kind.EAGLE3}
DEEP_SPEC = "Qwen3DSparkModel"  # The architecture of DSpark's published checkpoints.
MARKOV_HEADS = ("vanilla", "gated", "rnn")


def kind_in(name: str, settings: Mapping[str, Any]) -> Kind:
    """The kind of the model `name`, whose config is `settings`."""
    architectures = " ".join(map(str, settings.get("architectures") or ())).lower()
    if (speculator := settings.get("speculators_model_type")) is not None:
        if str(speculator) not in _SPECULATORS:
            raise StartupError(
                f"{name} is a speculator of the type {speculator!r}; supported are {', '.join(_SPECULATORS)}"
            )
        return _SPECULATORS[speculator]
    if "dflash" in architectures or "dspark" in architectures or "dflash_config" in settings:
        return Kind.BLOCK
    if _is_d3d(settings):
        return Kind.D3D
    # The first EAGLE-3 checkpoints call themselves plain Llamas.
    return Kind.EAGLE3 if "eagle3" in architectures or "draft_vocab_size" in settings else Kind.MODEL


def _is_d3d(settings: Mapping[str, Any]) -> bool:
    """By the marks that its makers' loader goes by. The newer checkpoints call themselves plain Qwen3."""
    names_its_class = "modeling_d3d.D3DForCausalLM" in str(settings.get("auto_map"))
    return bool(settings.get("d3d_draft")) or names_its_class or settings.get("model_type") in ("d3d", "sdar")


def check_drafter(name: str, kind: Kind, settings: Mapping[str, Any]) -> None:
    """Refuses what its config rules out, for a drafter that is no language model."""
    if settings.get("quantization_config"):
        raise StartupError(f"{name} sets quantization_config, but {kind.value} must be unquantised")
    if kind is Kind.BLOCK:
        check_dspark(name, settings)


def check_dspark(name: str, settings: Mapping[str, Any]) -> None:
    """Refuses the variants of DSpark that have other layers than Qwen3's, or another Markov head."""
    others = [each for each in map(str, settings.get("architectures") or ()) if "dspark" in each.lower()]
    if others and DEEP_SPEC not in others and "speculators_model_type" not in settings:
        raise StartupError(
            f"{name} is a {others[0]}; of DSpark, only {DEEP_SPEC} and the speculators format are served"
        )
    if str(head := settings.get("markov_head_type") or "vanilla").lower() not in MARKOV_HEADS:
        raise StartupError(f"{name} has the Markov head {head!r}; supported are {', '.join(MARKOV_HEADS)}")
    if str(head).lower() == "rnn" and settings.get("sample_from_anchor") is False:  # Its state would skip a row.
        raise StartupError(f"{name} has the Markov head 'rnn', which is served only with sample_from_anchor")
