"""Runners that replay the traces of `record_traces.py`, with no model behind them.

A request's prompt is one token, the number of a trace. On the trace the drafter ranks the target's token where the
real one did, with the real scores. Off it, where no token can be accepted anyway, it is as sure of itself as at the
same position on it. Decode greedily: the scores of a sampled trace already hold its noise.
"""

import zlib

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.runner import Batch, Result, Shape

VOCAB_SIZE = 4096
Trace = list[tuple[int, list[float]]]


class ReplayRunner:
    kernels = "replay"
    page_bytes = 1024

    def __init__(self, traces: list[Trace], drafter: bool) -> None:
        self.shape = Shape(VOCAB_SIZE, 1024)
        self._traces, self._drafter = traces, drafter

    def reserve(self, pages: int) -> None:
        self._kv = np.zeros((pages, PAGE_SIZE), np.int64)

    def run(self, batch: Batch) -> Result:
        segments = batch.segments
        logits = np.full((sum(segment.outputs for segment in segments), VOCAB_SIZE), -1e4, np.float32)
        rows = iter(logits)
        for segment in segments:
            if segment.fork is not None:
                self._kv[segment.pages[segment.start // PAGE_SIZE]] = self._kv[segment.fork]
            for position, token in enumerate(segment.tokens, segment.start):
                self._kv[segment.pages[position // PAGE_SIZE], position % PAGE_SIZE] = token
            text, end = self._kv[list(segment.pages)].ravel(), segment.start + len(segment.tokens)
            for length in range(end - segment.outputs + 1, end + 1):
                self._fill(next(rows), text[:length])
        return Result(logits)

    def _fill(self, row: np.ndarray, text: np.ndarray) -> None:
        token = zlib.crc32(text.tobytes()) % VOCAB_SIZE
        if self._drafter:
            trace = self._traces[text[0] % len(self._traces)]
            rank, scores = trace[(len(text) - 1) % len(trace)]
            row[(token - rank + np.arange(len(scores))) % VOCAB_SIZE] = scores
        else:
            row[token] = 0
