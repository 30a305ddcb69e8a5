"""Runners that replay the traces of `record_traces.py` at a GPU's pace, with no model behind them.

A request's prompt is one token, the number of a trace. On the trace the drafter ranks the target's token where the
real one did, with the real scores. Off it, where no token can be accepted anyway, it is as sure of itself as at the
same position on it. Decode greedily: the scores of a sampled trace already hold its noise.
"""

import time
from itertools import islice

import torch
from emulation import Pace, Trace

from foredraft.decoding.batch import NO_STATE, ONE_STATE, PAGE_SIZE, Segment, StateSizes
from foredraft.models.backends.gpu.layout import Layout, pieces
from foredraft.models.runner import NO_SLIDING, Batch, Result, Shape, TopTokens

VOCAB_SIZE = 4096
LAUNCH_SECONDS = 0.0001  # For the calls into CUDA, which no table shows: two uploads, three graphs and a download.
WAKING_SECONDS = 0.00015  # A sleep ends about this late. CUDA spins, so the end of a pass is awaited likewise.

Slot = tuple[int, int]  # What the cache holds for a position: the trace's number, and a hash of the text so far.


class ReplayRunner:
    """It keeps the host as busy as `GpuRunner` does: that fills a table, launches, and reads the sampling settings.

    The replay itself then takes some of the time in which a real host would be free.
    """

    kernels = "replay"
    state_bytes = NO_STATE
    sliding = NO_SLIDING
    page_bytes = 1024

    def __init__(self, traces: list[Trace] | None, pace: Pace) -> None:
        """The drafter has the traces, and the target none."""
        self.shape = Shape(VOCAB_SIZE, 1024)
        self._traces, self._pace = traces, pace
        self._layout = Layout(torch.device("cpu"), self.shape.context_length, rows_per_run=16)

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        self._cache: list[list[Slot]] = [[(0, 0)] * PAGE_SIZE for _ in range(pages)]

    def run(self, batch: Batch) -> Result:
        began = time.perf_counter()
        counts = [self._layout.fill(piece, len(self._cache)) for piece in pieces(batch.segments)]
        _spin_until(time.perf_counter() + LAUNCH_SECONDS)
        batch.meanwhile()
        outputs = [output for segment in batch.segments for output in self._replay(segment)]
        if not all(islice(batch.sampling, len(outputs))):
            raise ValueError("a replay has no logits, so it takes only the options that a device samples")
        ends = began + sum(self._pace(rows) for rows, _ in counts)
        if (asleep := ends - WAKING_SECONDS - time.perf_counter()) > 0:
            time.sleep(asleep)
        _spin_until(ends)
        return Result(outputs)

    def _replay(self, segment: Segment) -> list[TopTokens]:
        cache, pages, start = self._cache, segment.pages, segment.start
        if segment.fork is not None:
            cache[pages[start // PAGE_SIZE]] = cache[segment.fork].copy()
        number, text = cache[pages[(start - 1) // PAGE_SIZE]][(start - 1) % PAGE_SIZE] if start else (None, 0)
        outputs = []
        for position, token in enumerate(segment.tokens, start):
            number, text = token if number is None else number, hash((text, token))
            cache[pages[position // PAGE_SIZE]][position % PAGE_SIZE] = number, text
            if position >= segment.end - segment.outputs:
                outputs.append(self._top_tokens(number, position, pick=text % VOCAB_SIZE))
        return outputs

    def _top_tokens(self, number: int, position: int, pick: int) -> TopTokens:
        if self._traces is None:
            return TopTokens([pick], [0.0])
        trace = self._traces[number % len(self._traces)]
        rank, scores = trace[position % len(trace)]
        return TopTokens([(pick - rank + place) % VOCAB_SIZE for place in range(len(scores))], scores)


def _spin_until(end: float) -> None:
    while time.perf_counter() < end:
        pass
