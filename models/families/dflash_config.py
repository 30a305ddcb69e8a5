"""A block drafter's settings, from any format of checkpoint, and whether they fit a target."""

from dataclasses import dataclass, replace
from typing import Any

import transformers

from foredraft.decoding.drafter.block_planner import BlockShape
from foredraft.decoding.errors import StartupError
from foredraft.models.families.blocks import CANDIDATES, Config
from foredraft.models.runner import Shape
from foredraft.text.configs.drafters import DEEP_SPEC, check_dspark
from foredraft.text.configs.supported import check_options

MARKOV_CANDIDATES = 256  # DSpark needs more, since its head is trained to lift tokens from anywhere in the vocabulary.


@dataclass(frozen=True)
class Refinements:
    """What DFlash2 adds."""

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class Markov:
    """What DSpark adds."""

    kind: str  # One of `MARKOV_HEADS`.
    rank: int


@dataclass(frozen=True)
class BlockConfig:
    layer: Config  # transformers' config of the drafter's own layers.
    block: BlockShape
    taps: tuple[int, ...]  # The target's layers whose outputs are read, from 0.
    causal: tuple[bool, ...]  # For each of its own layers, as are the windows.
    windows: tuple[int | None, ...]
    refinements: Refinements | None
    draft_vocab_size: int
    target_layers: int | None = None  # Of the target that it was trained for, if it says.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    markov: Markov | None = None

    @property
    def shape(self) -> Shape:
        return Shape(self.layer.vocab_size, self.layer.max_position_embeddings)

    @property
    def attention_bias(self) -> bool:
        return getattr(self.layer, "attention_bias", False)

    @property
    def has_own_head(self) -> bool:
        """Whether it drafts from a smaller vocabulary than the target's."""
        return self.draft_vocab_size != self.layer.vocab_size

    @property
    def candidates(self) -> int:
        if self.refinements:
            return self.refinements.selector_top_k
        return min(MARKOV_CANDIDATES if self.markov else CANDIDATES, self.draft_vocab_size)


def read_config(name: str, settings: dict[str, Any]) -> BlockConfig:
    """The drafter's settings, from whichever format its config.json has."""
    check_dspark(name, settings)
    try:
        if "speculators_model_type" in settings:
            config = _speculators(settings)
        else:
            config = _deep_spec(settings) if DEEP_SPEC in (settings.get("architectures") or ()) else _z_lab(settings)
    except KeyError as error:
        raise StartupError(f"the config of the block drafter {name} has no {error.args[0]}") from None
    check_options(name, config.layer.to_dict())
    if config.block.slots < 1:
        raise StartupError(f"{name} has a block size of {config.block.rows}, which leaves nothing to draft")
    return config


def check_fit(name: str, config: BlockConfig, target: Config) -> None:
    """Refuses a drafter that does not fit `target`, which is transformers' config of the target's text part."""
    layer, layers = config.layer, target.num_hidden_layers
    if layer.hidden_size != target.hidden_size:
        reason = f"it reads hidden states of width {layer.hidden_size}, and the target's have {target.hidden_size}"
    elif config.target_layers not in (None, layers):
        reason = f"it was made for a target of {config.target_layers} layers, and this one has {layers}"
    elif not config.taps or not all(0 <= tap < layers for tap in config.taps):
        reason = f"it reads the layers {list(config.taps)}, and the target has 0 to {layers - 1}"
    elif layer.vocab_size != target.vocab_size:
        reason = f"it was made for a vocabulary of {layer.vocab_size} tokens, and the target has {target.vocab_size}"
    elif not 0 <= config.block.mask < target.vocab_size:
        reason = f"its mask token {config.block.mask} is not among the target's {target.vocab_size}"
    else:
        return
    raise StartupError(f"the block drafter {name} does not fit the target: {reason}")


def _z_lab(settings: dict[str, Any]) -> BlockConfig:
    """z-lab's format. Its own keys stand in `dflash_config`, or in older checkpoints beside those of the layers."""
    own = _without_nulls(settings | (settings.get("dflash_config") or {}))
    layer = transformers.Qwen3Config.from_dict({key: settings[key] for key in settings.keys() - {"is_causal"}})
    sliding, rows = _sliding(layer), own.get("block_size", 16)
    is_dflash2 = "conv_kernel_size" in own or "DFlash2DraftModel" in own.get("architectures", ())
    return BlockConfig(
        layer,
        _block(rows, own["mask_token_id"], anchor_guesses=False),
        taps=tuple(own.get("target_layer_ids") or _spread(len(sliding), own["num_target_layers"])),
        causal=tuple(slides if settings.get("is_causal") is None else settings["is_causal"] for slides in sliding),
        windows=tuple(layer.sliding_window if slides else None for slides in sliding),
        refinements=_refinements(own) if is_dflash2 else None,
        draft_vocab_size=layer.vocab_size,
        target_layers=own.get("num_target_layers"),
        embedding_scale=own.get("input_embedding_scale", 1.0),
        logit_scale=own.get("output_multiplier", 1.0),
        logit_cap=own.get("final_logit_softcapping", 0.0),
    )


def _deep_spec(settings: dict[str, Any]) -> BlockConfig:
    """DSpark as its makers save it: z-lab's older layout, but the anchor's row guesses too."""
    own, config = _without_nulls(settings | (settings.get("dflash_config") or {})), _z_lab(settings)
    block = _block(own["block_size"], config.block.mask, own.get("sample_from_anchor", True))
    return replace(config, block=block, markov=_markov(own["markov_rank"], own))


def _speculators(settings: dict[str, Any]) -> BlockConfig:
    own = _without_nulls(settings)
    kind = own["speculators_model_type"]
    layer = transformers.AutoConfig.for_model(**{"model_type": "qwen3"} | own["transformer_layer_config"])
    sliding, rows = _sliding(layer), own["block_size"]
    both_ways = own.get("sliding_window_non_causal", kind == "dflash2")
    return BlockConfig(
        layer,
        _block(rows, own["mask_token_id"], own.get("sample_from_anchor", kind == "dspark")),
        taps=tuple(number - 1 for number in own["aux_hidden_state_layer_ids"]),  # There, 0 is the embedding.
        causal=tuple(slides and not both_ways for slides in sliding),
        windows=tuple(layer.sliding_window if slides else None for slides in sliding),
        refinements=_refinements(own) if kind == "dflash2" else None,
        draft_vocab_size=own.get("draft_vocab_size", layer.vocab_size),
        markov=_markov(own.get("markov_rank", 256), own) if kind == "dspark" else None,
    )


def _block(rows: int, mask: int, anchor_guesses: bool) -> BlockShape:
    """Every row after the anchor's is a slot, and that one too if it guesses."""
    return BlockShape(rows, rows if anchor_guesses else rows - 1, mask)


def _markov(rank: int, own: dict[str, Any]) -> Markov | None:
    return Markov(own.get("markov_head_type", "vanilla").lower(), rank) if rank else None


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _refinements(own: dict[str, Any]) -> Refinements:
    return Refinements(own["conv_kernel_size"], own["conv_group_size"], own["selector_rank"], own["selector_top_k"])


def _sliding(layer: Config) -> list[bool]:
    kinds = getattr(layer, "layer_types", None) or [None] * layer.num_hidden_layers
    return [kind == "sliding_attention" for kind in kinds]


def _spread(count: int, layers: int) -> list[int]:
    """The taps of a checkpoint that names none: evenly from the second layer to the third from last."""
    return [round(1 + i * (layers - 4) / (count - 1)) for i in range(count)] if count > 1 else [layers // 2]
