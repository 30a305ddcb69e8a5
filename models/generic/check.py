"""The check at load for a model on transformers' layers: the runner against stock transformers, on the same weights.

A short text cannot show what begins after thousands of tokens. So windows and chunks are narrowed until it passes them,
and a second text is placed at the end of the context, in the same passes as the first.
"""

import inspect
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.models.generic.attention import UnpageableError
from foredraft.models.generic.runner import GenericRunner
from foredraft.models.reference import Reference
from foredraft.models.runner import forward

_PIECES = (1, 18, 2, 19)  # One pass for each.
_REJECTED = 3  # How many drafts follow each piece, for the next to roll back.
_WINDOW = 13
_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size")
_CROWD = 64  # So many equal rows in one pass all take the same experts, and overflow any that has a capacity.
# A near tie between two experts may fall either way, and then a right model fails. It will not on every text.
_TRIES = 3


def check(model: PreTrainedModel, context_length: int, rope_anchor: int | None) -> None:
    """Raises `UnpageableError` unless a runner of this model gives stock transformers' logits."""
    with _in_float32(model), _narrow_windows(model.config.get_text_config(), context_length):
        for seed in range(_TRIES):
            if not (fault := _first_fault(model, context_length, rope_anchor, seed)):
                return
    raise UnpageableError(fault)


def _first_fault(model: PreTrainedModel, context_length: int, rope_anchor: int | None, seed: int) -> str | None:
    runner = GenericRunner(model, context_length, rope_anchor)
    tokens = _probe(model.config, runner.shape.vocab_size, seed)[: context_length - _REJECTED]
    shift = context_length - _REJECTED - len(tokens)
    runner.reserve(1)
    alone = forward(runner, [Segment(tokens[:PAGE_SIZE], 0, [0], len(tokens[:PAGE_SIZE]))])
    crowd = forward(runner, [Segment(tokens[:1], 0, [0], 1)] * _CROWD)
    early, late = _in_pieces(runner, tokens, shift)

    model.set_attn_implementation("eager")
    stock = _stock_early(model, tokens, rope_anchor)
    if not _agree(alone, stock[:PAGE_SIZE]):
        return "its logits differ from stock transformers', as when it mixes or counts tokens outside attention"
    if not _agree(crowd, stock[:1]):
        return "its logits depend on how many rows a pass has, as when experts have a capacity"
    if not _agree(early, stock):
        return "its logits change when a text is read in pieces, beside one at the end of the context"
    if not _agree(late, _stock_late(model, tokens, shift)):
        return "its logits differ from those that stock transformers decodes at the end of the context"
    return None


def _agree(logits: np.ndarray, expected: np.ndarray) -> bool:
    return Reference(expected, None).agrees_with(logits)


def _probe(config: Any, vocab_size: int, seed: int) -> list[int]:
    """Random tokens, and among them those that a model may treat apart: the last, and all that its config names."""
    settings = config.get_text_config().to_dict() | config.to_dict()
    named = {value for key, value in settings.items() if re.search("_token_(id|index)$", key) and type(value) is int}
    special = [token for token in (vocab_size - 1, *sorted(named)) if 0 <= token < vocab_size]
    tokens = random.Random(seed).choices(range(vocab_size), k=sum(_PIECES))
    return [*tokens[:5], *special, *tokens[5:]][: len(tokens)]


def _in_pieces(runner: GenericRunner, tokens: list[int], shift: int) -> tuple[np.ndarray, np.ndarray]:
    """The logits of the text at its own positions and `shift` later, from passes that hold a piece of each."""
    count = pages_for(len(tokens) + _REJECTED)
    runner.reserve(2 * count)
    tables = [range(first, 2 * count, 2)[::-1] for first in (0, 1)]
    kept, start = [], 0
    for size in _PIECES:
        piece = tokens[start : start + size]
        drafted = piece + [0] * _REJECTED
        logits = runner.run_shifted([Segment(drafted, start, pages, len(drafted)) for pages in tables], [0, shift])
        kept.append(logits.reshape(2, len(drafted), -1)[:, : len(piece)])
        start += len(piece)
    early, late = np.concatenate(kept, axis=1)
    return early, late


class _LateCache(DynamicCache):
    """A cache that claims `shift` more tokens than it holds, for a layer that takes its positions from that."""

    def __init__(self, config: Any, shift: int) -> None:
        super().__init__(config=config)
        self._shift = shift

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx) + self._shift

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx)  # Masks go by this, and must fit the keys that are really there.


def _stock_early(model: PreTrainedModel, tokens: list[int], rope_anchor: int | None) -> np.ndarray:
    """transformers' logits for the text in one pass. If it can, it numbers the tokens itself: not all start at 0."""
    if rope_anchor is None:
        return _stock_pass(model, tokens, use_cache=False)
    positions = torch.tensor([[*range(len(tokens)), rope_anchor]], device=model.device)
    unpadded = torch.ones_like(positions)  # Without it, the gap would begin another text.
    return _stock_pass(model, [*tokens, 0], position_ids=positions, attention_mask=unpadded, use_cache=False)[:-1]


def _stock_late(model: PreTrainedModel, tokens: list[int], shift: int) -> np.ndarray:
    """transformers' logits for the text from the position `shift` on, in two passes over its own cache."""
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cached = {argument: _LateCache(model.config, shift), "use_cache": True}
    positions = torch.arange(shift, shift + len(tokens), device=model.device)[None]
    halves = slice(len(tokens) // 2), slice(len(tokens) // 2, None)
    return np.concatenate(
        [_stock_pass(model, tokens[half], position_ids=positions[:, half], **cached) for half in halves]
    )


@torch.no_grad()
def _stock_pass(model: PreTrainedModel, tokens: list[int], **inputs: Any) -> np.ndarray:
    return model(input_ids=torch.tensor([tokens], device=model.device), **inputs).logits[0].float().cpu().numpy()


@contextmanager
def _narrow_windows(config: Any, context_length: int) -> Iterator[None]:
    """Has the masks' windows and chunks end within the probe. transformers reads them anew for each pass."""
    with ExitStack() as originals:
        for setting in _WINDOW_SETTINGS:
            if (size := getattr(config, setting, None)) and _WINDOW < size < context_length:
                originals.callback(setattr, config, setting, size)
                setattr(config, setting, _WINDOW)
        yield


@contextmanager
def _in_float32(model: PreTrainedModel) -> Iterator[None]:
    """Has the model compute in float32, since rounding to 16 bits would hide a small error.

    A layer's weights are widened only while it runs. It is widened whole, because it may read those of its parts.
    """
    layers = list(_layers(model))
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    with ExitStack() as hooks, ExitStack() as running_layer:
        hooks.enter_context(_widened([weight for weight in model.parameters() if weight not in in_layers]))

        def widen(layer: torch.nn.Module, _inputs: Any) -> None:
            running_layer.enter_context(_widened(list(layer.parameters())))

        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(widen))
            hooks.enter_context(layer.register_forward_hook(lambda *_: running_layer.close()))
        yield


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, torch.nn.ModuleList) else _layers(child)


@contextmanager
def _widened(weights: Sequence[torch.Tensor]) -> Iterator[None]:
    originals = [weight.data for weight in weights]
    try:
        for weight in weights:
            if weight.is_floating_point():
                weight.data = weight.data.float()
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original
