"""The runner for any device: transformers' own forward pass, with paged attention plugged in.

Stock torch kernels round differently from one batch shape to the next, so this path never promises the same tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.models.families import Shape
from foredraft.models.runner import flatten


@dataclass(frozen=True)
class _Span:
    rows: slice
    start: int
    slots: torch.Tensor  # Where each position up to the segment's end lives in the cache.
    fork: int | None
    first_page: int


def _paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    paged_kv: torch.Tensor,
    spans: Sequence[_Span],
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Query, key and value are [1, heads, rows, head size]; the result is [1, rows, heads, head size]."""
    keys, values = paged_kv[module.layer_idx]
    results = []
    for span in spans:
        if span.fork is not None:
            pages = paged_kv[module.layer_idx].unflatten(2, (-1, PAGE_SIZE))
            pages[:, :, span.first_page] = pages[:, :, span.fork]
        keys.index_copy_(1, span.slots[span.start :], key[0, :, span.rows])
        values.index_copy_(1, span.slots[span.start :], value[0, :, span.rows])
        positions = torch.arange(len(span.slots), device=query.device)
        distance = positions[span.start :, None] - positions
        visible = (distance >= 0) & (distance < (sliding_window or len(positions)))
        context = (keys.index_select(1, span.slots)[None], values.index_select(1, span.slots)[None])
        results.append(
            F.scaled_dot_product_attention(query[:, :, span.rows], *context, visible, scale=scaling, enable_gqa=True)
        )
    return torch.cat(results, 2).transpose(1, 2), None


AttentionInterface.register("foredraft_paged", _paged_attention)


class PlainRunner:
    kernels = "torch"

    def __init__(self, model: Any, device: str) -> None:
        self.shape = Shape.of(model.config)
        self.page_bytes = self.shape.values_per_page * model.dtype.itemsize
        self._device = torch.device(device)
        self._model = model.to(self._device)
        self._model.set_attn_implementation("foredraft_paged")
        self._taps: Sequence[int] = ()
        self.features = np.empty((0, 0), np.float32)
        self.reserve(1)

    def tap(self, layers: Sequence[int], weight: torch.Tensor) -> None:
        self._taps, self._tap_weight = layers, weight.to(self._device, torch.float32)

    def reserve(self, pages: int) -> None:
        size = (self.shape.layers, 2, self.shape.kv_heads, pages * PAGE_SIZE, self.shape.head_size)
        self._kv = torch.empty(size, dtype=self._model.dtype, device=self._device)

    @torch.no_grad()
    def forward(self, segments: Sequence[Segment], background: bool = False) -> np.ndarray:
        tokens, positions, wanted = (torch.from_numpy(array).to(self._device) for array in flatten(segments))
        spans, row = [], 0
        for segment in segments:
            count = len(segment.tokens)
            slots = (np.array(segment.pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()
            used = torch.from_numpy(slots[: segment.start + count]).to(self._device)
            first_page = segment.pages[segment.start // PAGE_SIZE]
            spans.append(_Span(slice(row, row + count), segment.start, used, segment.fork, first_page))
            row += count
        output = self._model(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=wanted,
            paged_kv=self._kv,
            spans=spans,
            output_hidden_states=bool(self._taps),
        )
        if self._taps:
            tapped = torch.cat([output.hidden_states[layer + 1][0] for layer in self._taps], 1)
            self.features = F.linear(tapped.float(), self._tap_weight).cpu().numpy()
        return output.logits[0].float().cpu().numpy()
