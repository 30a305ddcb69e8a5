"""One rank's share of a checkpoint, as a transformers model whose forward pass gives the whole model's logits."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from foredraft.decoding.errors import StartupError
from foredraft.models.families import FAMILIES, Shape, find
from foredraft.models.group import Group
from foredraft.models.ranks.split import Share, share_of

_OUTPUTS, _INPUTS = 0, 1  # The axes of a linear layer's weight.
_HEAD = "lm_head.weight"


class _Cut(NamedTuple):
    axis: int
    kept: slice
    length: int  # Of that axis in the whole model.


class Shard:
    """`config` and `read_weights` make the layers; `complete` then adds the head and the calls to the group."""

    def __init__(self, whole: Any, files: Sequence[Path], dtype: torch.dtype, group: Group) -> None:
        self._whole, self._files, self._dtype, self._group = whole, files, dtype, group
        self._share = share = share_of(whole, group.rank, group.size)
        self.config = copy.deepcopy(whole)
        self.config.head_dim = Shape.of(whole).head_size
        self.config.num_attention_heads, self.config.num_key_value_heads = len(share.heads), len(share.kv_heads)
        self.config.intermediate_size = len(share.units)
        self.config.tie_word_embeddings = True  # So that transformers makes no head of the full size.

    def read_weights(self) -> dict[str, torch.Tensor]:
        cuts = _cuts(self._whole, self._share)
        weights = {}
        for path in self._files:
            with safe_open(path, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    module = key.rpartition(".")[0]
                    cut = next((cut for name, cut in cuts.items() if f".{module}".endswith(f".{name}")), None)
                    part = tensors.get_tensor(key) if cut is None else self._read_part(key, tensors.get_slice(key), cut)
                    # A view would keep the whole file mapped.
                    weights[key] = part.to(self._dtype, copy=True, memory_format=torch.contiguous_format)
        self._head = weights.pop(_HEAD, None)
        if self._head is None and not self._whole.tie_word_embeddings:
            raise StartupError(f"{self._whole.name_or_path} lacks {_HEAD}, which its config needs")
        return weights

    def complete(self, model: Any) -> None:
        group, logits, vocab_size = self._group, self._share.logits, self._whole.vocab_size
        rows = model.get_input_embeddings().weight[logits.start : logits.stop] if self._head is None else self._head
        padding = rows.new_zeros(len(logits) - len(rows), rows.shape[1])
        model.lm_head.weight = torch.nn.Parameter(torch.cat([rows, padding]), requires_grad=False)
        model.lm_head.out_features, model.config.tie_word_embeddings = len(logits), False
        model.lm_head.register_forward_hook(lambda _module, _inputs, part: group.join(part)[..., :vocab_size])

        family = FAMILIES[model.config.model_type]
        for layer in find(model, family.layers):
            for path in (f"{family.attention}.{family.output}", family.down):
                find(layer, path).register_forward_hook(lambda _module, _inputs, part: group.sum(part))

    def _read_part(self, key: str, stored: Any, cut: _Cut) -> torch.Tensor:
        shape = stored.get_shape()
        if cut.axis == len(shape):  # The bias of a layer whose partial results are summed. It must count once.
            return stored[:] if self._group.rank == 0 else torch.zeros(shape)
        if shape[cut.axis] != cut.length:  # Else a config that understates a size would cut weights off unnoticed.
            raise StartupError(f"{self._whole.name_or_path} has a {key} whose shape {shape} does not fit its config")
        return stored[cut.kept] if cut.axis == _OUTPUTS else stored[:, cut.kept]


def _cuts(config: Any, share: Share) -> dict[str, _Cut]:
    """By the end of a module's path. Every other weight is whole on every rank."""
    family, shape = FAMILIES[config.model_type], Shape.of(config)

    def span(kept: range, count: int, width: int = 1) -> tuple[slice, int]:
        return slice(min(kept.start, count) * width, min(kept.stop, count) * width), count * width

    queries = span(share.heads, config.num_attention_heads, shape.head_size)
    keys = span(share.kv_heads, shape.kv_heads, shape.head_size)
    units = span(share.units, config.intermediate_size)
    query, key, value = (f"{family.attention}.{name}" for name in family.qkv)
    return {
        query: _Cut(_OUTPUTS, *queries),
        key: _Cut(_OUTPUTS, *keys),
        value: _Cut(_OUTPUTS, *keys),
        f"{family.attention}.{family.output}": _Cut(_INPUTS, *queries),
        **dict.fromkeys(family.up, _Cut(_OUTPUTS, *units)),
        family.down: _Cut(_INPUTS, *units),
        "lm_head": _Cut(_OUTPUTS, *span(share.logits, shape.vocab_size)),
    }
