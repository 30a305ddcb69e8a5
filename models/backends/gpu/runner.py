"""The runner for the Triton kernels. A step is a graph each for the layers, the head and the sampler, and one wait."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch

from foredraft.decoding.batch import ONE_STATE, Segment, StateSizes
from foredraft.models.backends.gpu import graphs
from foredraft.models.backends.gpu.layout import bucket, fetch, pieces, upload
from foredraft.models.backends.gpu.linear import linear_parts, vendor_parts
from foredraft.models.backends.gpu.sampler import FusedSampler
from foredraft.models.backends.gpu.stages import Stages
from foredraft.models.group import Group
from foredraft.models.program.program import Program
from foredraft.models.runner import Batch, Output, Result, RowSampling


class GpuRunner:
    """Runs a program on the Triton kernels.

    It keeps no reference to `program`. On a CPU it runs in Triton's interpreter, with the same buffers.
    """

    def __init__(
        self, program: Program, device: str, group: Group | None = None, vendor: bool = False, use_graphs: bool = True
    ) -> None:
        self.shape = program.shape
        self.kernels = "triton-cublas" if vendor else "triton"
        self.page_bytes, self.sliding = program.page_bytes, program.sliding
        self.state_bytes = program.state_bytes
        self.device = torch.empty(0, device=device).device  # With its index, which other threads need.
        self._stream = torch.cuda.Stream(self.device) if use_graphs and self.device.type == "cuda" else None
        self._stages = stages = Stages(program, self.device, vendor_parts if vendor else linear_parts, group)
        self._sampler = FusedSampler(stages.output)
        self._ingests = bool(program.ingest)
        self._recorded = (
            stages.run_layers,
            stages.run_head,
            *([stages.run_ingest] if self._ingests else []),
            *(self._sampler.stages if program.gives_logits else []),
        )
        self._replays = graphs.eager(self._recorded)
        self._recorder = graphs.Recorder(group)

    @property
    def warning(self) -> str | None:
        return self._recorder.warning

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        """Replaces the cache and the state. Graphs hold their addresses, so all ranks record them anew, together."""
        self._replays = graphs.eager(self._recorded)
        self._stages.reserve(0)  # Never two caches at once.
        with self._on_card():
            torch.cuda.empty_cache()
            self._stages.reserve(pages, states, sliding_pages)
            if self._stream:
                self._stages.fill([])
                self._sampler.clear()
                self._replays = self._recorder.capture(self._recorded, self._stream)

    def narrow_windows(self, by: int) -> None:
        """Narrows the sliding windows. Graphs hold them, so passes run without graphs until the next `reserve`."""
        self._stages.narrowing = by
        self._replays = graphs.eager(self._recorded)

    def run(self, batch: Batch) -> Result:
        with self._on_card():
            if self._ingests and batch.features is not None:
                self._ingest(batch.segments, batch.features)
                batch.meanwhile()
                return Result(())
            outputs: list[Output] = []
            features: list[torch.Tensor] = []
            sampling, given = chain(batch.sampling, repeat(None)), batch.features
            for number, piece in enumerate(pieces(batch.segments)):
                rows, wanted = self._launch(piece, given)
                given = None if given is None else given[rows:]
                if number == 0:
                    batch.meanwhile()
                if batch.discard:
                    continue
                if self._stages.features is not None:
                    features.append(fetch(self._stages.features[:rows]))
                outputs += self._collect(list(islice(sampling, wanted)))
        return Result(outputs, np.concatenate(features) if features else None)

    def _ingest(self, segments: Sequence[Segment], features: np.ndarray) -> None:
        stages = self._stages
        for piece in pieces(segments):
            rows, _ = stages.fill(piece)
            upload(stages.given_features[:rows], features[:rows].astype(np.float32))
            self._replay(stages.run_ingest, rows)
            features = features[rows:]

    def _launch(self, piece: Sequence[Segment], given: np.ndarray | None) -> tuple[int, int]:
        """Starts the layers and the head, on the first rows of any `given` features. Returns the rows and outputs."""
        # An index outside the embedding would not raise, but leave the process unable to use the card again.
        if any(min(s.tokens, default=0) < 0 or max(s.tokens, default=0) >= self.shape.vocab_size for s in piece):
            raise ValueError("a segment has a token outside the vocabulary")
        rows, outputs = self._stages.fill(piece)
        if given is not None:
            upload(self._stages.given_features[:rows], given[:rows].astype(np.float32))
        elif self._stages.given_features.numel() and not self._ingests:
            self._stages.given_features.zero_()
        self._replay(self._stages.run_layers, rows)
        if outputs:
            self._replay(self._stages.run_head, outputs)
        return rows, outputs

    def _collect(self, sampling: list[RowSampling | None]) -> list[Output]:
        """Waits for the piece that was launched, and returns its outputs: sampled where they can be, else logits."""
        if any(sampling):
            return self._sampler.sample(sampling, self._replay, self._wait)
        block = fetch(self._stages.output[: len(sampling)])
        self._wait()
        return list(block.numpy())

    def _replay(self, stage: graphs.Stage, rows: int) -> None:
        self._replays[stage, bucket(rows)]()

    def _on_card(self) -> AbstractContextManager[Any]:
        """Makes the card this thread's current device, on which Triton launches."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
