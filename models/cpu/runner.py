"""The runner for the compiled CPU kernels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.models.cpu import decoder
from foredraft.models.cpu.attention import QUERIES_PER_TASK, Rows, Workspace
from foredraft.models.cpu.machine import INSTRUCTION_SET, LANES
from foredraft.models.cpu.packing import allocate, padded, unpack_rows
from foredraft.models.cpu.team import Team
from foredraft.models.cpu.translate import ACTIVATIONS, activation_name, translate
from foredraft.models.families import FAMILIES, Shape, find
from foredraft.models.group import Group
from foredraft.models.runner import flatten


def obstacle(config: Any) -> str | None:
    """Why the kernels cannot run this model here, if they cannot."""
    if INSTRUCTION_SET is None:
        return "they need AVX2 with FMA, or 64-bit Arm"
    if (name := activation_name(config)) not in ACTIVATIONS:
        return f"they lack the activation {name!r}"
    return None


class CpuRunner:
    """Computes in float32 whatever the weights' type. It keeps no reference to `model`."""

    def __init__(self, model: Any, threads: int, quantize: bool = False, group: Group | None = None) -> None:
        self.shape = shape = Shape.of(model.config)
        self.kernels = f"{INSTRUCTION_SET}-int8" if quantize else f"{INSTRUCTION_SET}"
        self._decoder = translate(model, quantize)
        self._team = Team(threads)

        embedding = model.get_input_embeddings()
        self._hidden_size = embedding.weight.shape[1]
        # A head that shares its weights with the embedding already holds every one of them.
        tied = not quantize and embedding.weight.data_ptr() == model.lm_head.weight.data_ptr()
        self._embedding = None if tied else embedding.weight.detach().clone()
        self._embedding_scale = np.float32(getattr(embedding, "scalar_embed_scale", 1))
        learned = find(model, FAMILIES[model.config.model_type].position_embedding)
        self._position_embedding = None if learned is None else learned.weight.detach().float().numpy().copy()

        sharing = model.config.num_attention_heads // shape.kv_heads
        self._rows_per_run = max(QUERIES_PER_TASK // sharing, 1)
        widths = (shape.head_size, padded(shape.context_length) + LANES, padded(shape.head_size))
        self._workspace = Workspace(*(np.zeros((threads, self._rows_per_run * sharing, w), np.float32) for w in widths))
        self._activations = self._make_activations(1)
        # The spare plane keeps the pages' stride off a power of two, which would crowd them into a few cache sets.
        self._page_shape = (shape.layers * shape.kv_heads + 1, 2, PAGE_SIZE * padded(shape.head_size))
        self.page_bytes = 4 * math.prod(self._page_shape)
        self.reserve(1)

    def reserve(self, pages: int) -> None:
        self._kv = allocate((pages, *self._page_shape), np.float32)

    def forward(self, segments: Sequence[Segment], background: bool = False) -> np.ndarray:
        tokens, positions, wanted = flatten(segments)
        rows = self._locate(segments, positions)
        if len(tokens) > len(self._activations.stream):
            self._activations = self._make_activations(len(tokens))
        activations = decoder.Activations(*(array[: len(tokens)] for array in self._activations))
        activations.stream[:, : self._hidden_size] = self._embed(tokens, positions)
        logits = np.empty((len(wanted), padded(self.shape.vocab_size)), np.float32)
        arguments = (self._decoder, rows, wanted, activations, self._workspace, self._kv, logits)
        self._team.run(decoder.forward, *arguments, alone=background)
        return logits[:, : self.shape.vocab_size]

    def _embed(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        if self._embedding is None:
            vectors = unpack_rows(self._decoder.head, tokens)[:, : self._hidden_size]
        else:
            vectors = self._embedding.index_select(0, torch.from_numpy(tokens)).float().numpy()
        vectors = vectors * self._embedding_scale
        return vectors if self._position_embedding is None else vectors + self._position_embedding[positions]

    def _locate(self, segments: Sequence[Segment], positions: np.ndarray) -> Rows:
        """The kernels check no bounds, so everything that they will index by is checked here."""
        runs: list[tuple[int, int, int, int]] = []
        pages: list[int] = []
        row = 0
        for segment in segments:
            count = len(segment.tokens)
            end = segment.start + count
            fits = segment.start >= 0 and end <= min(self.shape.context_length, len(segment.pages) * PAGE_SIZE)
            if not fits or segment.outputs > count:
                raise ValueError(f"a segment from {segment.start} to {end} does not fit its pages or the context")
            for first in range(0, count, self._rows_per_run):
                fork = -1 if first or segment.fork is None else segment.fork
                runs.append((row + first, min(self._rows_per_run, count - first), len(pages), fork))
            pages += segment.pages[: pages_for(end)]
            row += count
        table = np.array(pages, np.int64)
        if table.min() < 0 or max(table.max(), *(run[3] for run in runs)) >= len(self._kv):
            raise ValueError("a segment names a page outside the KV cache")
        return Rows(positions, np.array(runs, np.int64), table)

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
