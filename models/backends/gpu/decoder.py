"""The model's pass as launches on fixed buffers: nine a layer. Its `run_` methods are stages of graphs."""

from collections.abc import Sequence

import torch

from foredraft.models.backends.gpu.attention import attend
from foredraft.models.backends.gpu.cache import copy_forks, store
from foredraft.models.backends.gpu.layout import MAX_ROWS, Layout
from foredraft.models.backends.gpu.linear import Linear, linear_parts, vendor_parts
from foredraft.models.backends.gpu.rowwise import add_norm, add_up
from foredraft.models.backends.gpu.weights import Weights
from foredraft.models.group import Group


class Decoder:
    """The residual stream, all sums and the logits are float32. What a matrix product reads has the weights' type."""

    def __init__(
        self, weights: Weights, layout: Layout, cache: torch.Tensor, vocab_size: int, group: Group | None, vendor: bool
    ) -> None:
        self._weights, self._layout, self._group = weights, layout, group
        self._multiply = vendor_parts if vendor else linear_parts
        self._hidden = weights.embedding.new_zeros((MAX_ROWS, weights.embedding.shape[1]))
        self._taps: list[int] = []
        self.cache = cache
        self.logits = self._hidden.new_zeros((MAX_ROWS, vocab_size), dtype=torch.float32)
        self.features: torch.Tensor | None = None

    def tap(self, layers: Sequence[int], weight: torch.Tensor) -> None:
        count, width = len(self._weights.layers), len(layers) * self._hidden.shape[1]
        if not all(0 <= layer < count for layer in layers) or weight.shape[1] != width:
            raise ValueError(f"cannot tap layers {list(layers)} of {count} with a weight of {weight.shape[1]} inputs")
        self._taps = list(layers)
        self._projection = Linear(weight.detach().to(self._hidden, copy=True).contiguous())
        self.features = self.logits.new_zeros((MAX_ROWS, len(weight)))

    def run_layers(self, rows: int) -> None:
        weights, layout, multiply, dtype = self._weights, self._layout, self._multiply, self._hidden.dtype
        copy_forks(self.cache, layout)
        stream = weights.embedding.index_select(0, layout.tokens[:rows]).float()
        if weights.embedding_scale != 1:
            stream *= weights.embedding_scale
        if weights.position_embedding is not None:
            stream += weights.position_embedding.index_select(0, layout.positions[:rows])
        x = add_norm(stream, None, weights.before_first, dtype)
        tapped = {}
        for index, (layer, cache) in enumerate(zip(weights.layers, self.cache, strict=True)):
            queries = store(multiply(x, layer.qkv), cache, layout, layer.rope, layer.query_norm, layer.key_norm)
            update = multiply(attend(queries, cache, layout, layer.scale, layer.window), layer.output)
            x = add_norm(stream, self._across_ranks(update), layer.before_mlp, dtype, layer.after_attention)
            update = multiply(multiply(x, layer.up)[0], layer.down)
            x = add_norm(stream, self._across_ranks(update), layer.before_next, dtype, layer.after_mlp)
            if index in self._taps:  # As in transformers, the last layer's output includes the final norm.
                tapped[index] = x if layer is weights.layers[-1] else stream.to(dtype, copy=True)
        self._hidden[:rows].copy_(x)
        if self.features is not None:
            joined = torch.cat([tapped[index] for index in self._taps], 1)
            add_up(multiply(joined, self._projection), self.features[:rows])

    def run_head(self, outputs: int) -> None:
        parts = self._multiply(self._hidden.index_select(0, self._layout.wanted[:outputs]), self._weights.head)
        if self._group:
            parts = self._group.join(add_up(parts)).contiguous()[None]
        add_up(parts, self.logits[:outputs], self._weights.logit_cap)

    def _across_ranks(self, parts: torch.Tensor) -> torch.Tensor:
        return self._group.sum(add_up(parts)).contiguous()[None] if self._group else parts
