"""The runner for the Triton kernels. A step is one upload, up to three graphs, and one wait."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.models.backends.gpu import graphs
from foredraft.models.backends.gpu.attention import rows_per_run
from foredraft.models.backends.gpu.decoder import Decoder
from foredraft.models.backends.gpu.layout import MAX_ROWS, Layout, bucket, pieces
from foredraft.models.backends.gpu.sampler import FusedSampler
from foredraft.models.backends.gpu.weights import read_weights
from foredraft.models.families import Shape
from foredraft.models.group import Group
from foredraft.models.runner import Draw, Output


class GpuRunner:
    """It keeps no reference to `model`. On a CPU it runs in Triton's interpreter, with the same buffers and padding."""

    on_device = True

    def __init__(
        self, model: Any, device: str, group: Group | None = None, vendor: bool = False, use_graphs: bool = True
    ) -> None:
        self.shape = shape = Shape.of(model.config)
        self.kernels = "triton-cublas" if vendor else "triton"
        self.page_bytes = shape.values_per_page * model.dtype.itemsize
        self.features = np.empty((0, 0), np.float32)
        weights = read_weights(model, torch.device(device))
        self.device = weights.embedding.device
        self._stream = torch.cuda.Stream(self.device) if use_graphs and self.device.type == "cuda" else None

        cache = weights.embedding.new_empty((shape.layers, 2, 0, shape.kv_heads, PAGE_SIZE, shape.head_size))
        run = rows_per_run(model.config.num_attention_heads, cache)
        self._layout = Layout(self.device, shape.context_length, run)
        self._decoder = Decoder(weights, self._layout, cache, shape.vocab_size, group, vendor)
        self._sampler = FusedSampler(self._decoder.logits)
        self._stages = (self._decoder.run_layers, self._decoder.run_head, self._sampler.run)
        self._forget_graphs()

    def reserve(self, pages: int) -> None:
        """Graphs hold the cache's address, so this records them anew. All ranks of a group do so together."""
        decoder = self._decoder
        self._forget_graphs()
        layers, _, _, *page = decoder.cache.shape
        decoder.cache = decoder.cache.new_empty((layers, 2, 0, *page))  # Never two at once.
        with self._on_card():
            torch.cuda.empty_cache()
            decoder.cache = decoder.cache.new_empty((layers, 2, pages, *page))
            if self._stream:
                self._layout.fill([], pages)
                self._sampler.fill([], MAX_ROWS)
                self._layers, self._head, self._sample = graphs.capture(self._stages, self._stream)

    def tap(self, layers: Sequence[int], weight: torch.Tensor) -> None:
        """From now on each pass leaves in `features` the outputs of those layers, side by side, times `weight`."""
        self._decoder.tap(layers, weight)
        self._forget_graphs()

    def forward(self, segments: Sequence[Segment], background: bool = False) -> np.ndarray:
        blocks = []
        with self._on_card():
            for outputs in self._passes(segments):
                blocks.append(_fetch(self._decoder.logits[:outputs]))
                self._wait()
        return np.concatenate([block.numpy() for block in blocks])

    def rank(self, segments: Sequence[Segment], draws: Iterable[Draw | None]) -> list[Output]:
        ranked: list[Output] = []
        unread = iter(draws)
        with self._on_card():
            for outputs in self._passes(segments):
                ranked += self._rank(list(islice(unread, outputs)))
        return ranked

    def follow(self, segments: Sequence[Segment]) -> None:
        with self._on_card():
            for piece in pieces(segments):
                self._launch(piece)

    def _passes(self, segments: Sequence[Segment]) -> Iterator[int]:
        """Starts each piece of the pass and yields its number of outputs. The caller must wait for each."""
        features = []
        for piece in pieces(segments):
            rows, outputs = self._launch(piece)
            if self._decoder.features is not None:
                features.append(_fetch(self._decoder.features[:rows]))
            yield outputs
        if features:
            self.features = np.concatenate([block.numpy() for block in features])

    def _launch(self, piece: Sequence[Segment]) -> tuple[int, int]:
        # An index outside the embedding would not raise, but leave the process unable to use the card again.
        if any(min(s.tokens, default=0) < 0 or max(s.tokens, default=0) >= self.shape.vocab_size for s in piece):
            raise ValueError("a segment has a token outside the vocabulary")
        rows, outputs = self._layout.fill(piece, self._decoder.cache.shape[2])
        self._layers[bucket(rows)]()
        if outputs:
            self._head[bucket(outputs)]()
        return rows, outputs

    def _rank(self, draws: list[Draw | None]) -> list[Output]:
        logits, sampler = self._decoder.logits, self._sampler
        rows = {index: _fetch(logits[index]) for index, draw in enumerate(draws) if draw is None}
        if len(rows) == len(draws):
            self._wait()
            return [row.numpy() for row in rows.values()]
        sampler.fill(draws, bucket(len(draws)))
        self._sample[bucket(len(draws))]()
        results = _fetch(sampler.results[: len(draws)])
        self._wait()
        found = sampler.read(results.numpy())
        if doubted := [index for index, leaders in enumerate(found) if leaders is None and index not in rows]:
            rows |= {index: _fetch(logits[index]) for index in doubted}
            self._wait()
        return [leaders or rows[index].numpy() for index, leaders in enumerate(found)]

    def _forget_graphs(self) -> None:
        self._layers, self._head, self._sample = graphs.eager(self._stages)

    def _on_card(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device, which each thread has its own of."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def _fetch(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in pinned memory, which is valid after the next wait."""
    return tensor.to("cpu", non_blocking=True, copy=True)
