"""The runner for the compiled CPU kernels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from foredraft.decoding.batch import Segment
from foredraft.models.backends.cpu import decoder
from foredraft.models.backends.cpu.cache import Cache
from foredraft.models.backends.cpu.machine import INSTRUCTION_SET, LANES
from foredraft.models.backends.cpu.packing import allocate, padded, unpack_rows
from foredraft.models.backends.cpu.projection import Projection
from foredraft.models.backends.cpu.team import Team
from foredraft.models.backends.cpu.translate import translate
from foredraft.models.families import FAMILIES, Shape, find
from foredraft.models.group import Group
from foredraft.models.runner import flatten


class CpuRunner:
    """Computes in float32 whatever the weights' type, unless it is `narrow`. It keeps no reference to `model`."""

    def __init__(
        self, model: Any, threads: int, quantize: bool = False, group: Group | None = None, narrow: bool = False
    ) -> None:
        self.shape = shape = Shape.of(model.config)
        self.kernels = f"{INSTRUCTION_SET}" + ("-int8" if quantize else "-bfloat16" if narrow else "")
        self._decoder = translate(model, quantize, narrow)
        self._team = Team(threads)

        embedding = model.get_input_embeddings()
        self._hidden_size = embedding.weight.shape[1]
        # A head that shares its weights with the embedding already holds every one of them.
        tied = not (quantize or group) and embedding.weight.data_ptr() == model.lm_head.weight.data_ptr()
        self._embedding = None if tied else embedding.weight.detach().clone()
        self._embedding_scale = np.float32(getattr(embedding, "scalar_embed_scale", 1))
        learned = find(model, FAMILIES[model.config.model_type].position_embedding)
        self._position_embedding = None if learned is None else learned.weight.detach().float().numpy().copy()

        self._cache = Cache(shape, model.config.num_attention_heads, threads)
        self.page_bytes = self._cache.page_bytes
        self._activations = self._make_activations(1)
        self._group = group
        self._head_outputs = len(model.lm_head.weight)
        self._head_stage = 2 * shape.layers
        # The stages before which the kernel hands back: every one, if there are sums to take with other ranks.
        self._pauses = list(range(1 if group else self._head_stage + 1, self._head_stage + 2))
        self._taps: list[int] = []
        self.features = np.empty((0, 0), np.float32)

    def reserve(self, pages: int) -> None:
        self._cache.reserve(pages)

    def tap(self, layers: Sequence[int], weight: torch.Tensor) -> None:
        self._taps = [2 * layer + 3 for layer in layers]  # The stage after a layer completes its output.
        self._pauses = sorted({*self._pauses, *self._taps})
        self._tap_projection = Projection(weight, None, self._team)

    def forward(self, segments: Sequence[Segment], background: bool = False) -> np.ndarray:
        tokens, positions, wanted = flatten(segments)
        rows = self._cache.locate(segments, positions)
        if len(tokens) > len(self._activations.stream):
            self._activations = self._make_activations(len(tokens))
        x = decoder.Activations(*(array[: len(tokens)] for array in self._activations))
        x.stream[:, : self._hidden_size] = self._embed(tokens, positions)
        logits = np.empty((len(wanted), padded(self._head_outputs)), np.float32)
        arguments, tapped = (rows, wanted, x, self._cache.workspace, self._cache.kv, logits), {}
        for first, end in pairwise([0, *self._pauses]):
            if self._group and first:
                x.update[:] = self._group.sum(torch.from_numpy(x.update)).numpy()
            self._team.run(decoder.forward, self._decoder, first, end, *arguments, alone=background)
            if end in self._taps:  # As in transformers, the last layer's output includes the final norm.
                tapped[end] = (x.normed if end > self._head_stage else x.stream)[:, : self._hidden_size].copy()
        if tapped:
            self.features = self._tap_projection(np.hstack([tapped[end] for end in self._taps]))
        if self._group and len(wanted):
            logits = self._group.join(torch.from_numpy(logits[:, : self._head_outputs]).contiguous()).numpy()
        return logits[:, : self.shape.vocab_size]

    def _embed(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        if self._embedding is None:
            vectors = unpack_rows(self._decoder.head, tokens)[:, : self._hidden_size]
        else:
            vectors = self._embedding.index_select(0, torch.from_numpy(tokens)).float().numpy()
        vectors = vectors * self._embedding_scale
        return vectors if self._position_embedding is None else vectors + self._position_embedding[positions]

    def _make_activations(self, rows: int) -> decoder.Activations:
        model = self._decoder
        hidden, attended, activated = model.qkv.inputs, model.output.inputs, model.mlp.down.inputs
        widths = {
            "stream": hidden,
            "normed": hidden,
            "qkv": model.qkv.panels.shape[2] * LANES,
            "attended": attended,
            "raised": model.mlp.up.panels.shape[2] * LANES,
            "activated": activated,
            "update": hidden,
            "levels": max(hidden, attended, activated) // 2,
        }
        # One more cache line a row, again to stay off a power of two. It also holds the scale of a row of levels.
        return decoder.Activations(**{name: allocate((rows, w + LANES), np.float32) for name, w in widths.items()})
