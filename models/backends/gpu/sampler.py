"""The sampler on the device, for rows that no option edits."""

import struct
from collections.abc import Sequence
from math import inf, log

import numpy as np
import torch
import triton

from foredraft.models.backends.gpu import race
from foredraft.models.backends.gpu.layout import MAX_ROWS, upload
from foredraft.models.runner import MAX_LEADERS, Draw, Leaders

_MOST_SPANS = 32  # Programs for a row.
_SETTINGS = struct.Struct("<Qdqddq")
_SKIP = _SETTINGS.pack(0, 0, 0, 1, -inf, 0)


class FusedSampler:
    def __init__(self, logits: torch.Tensor) -> None:
        """`logits` is the float32 [MAX_ROWS, vocabulary] that it will read."""
        self._logits = logits
        self._vocab_size = size = logits.shape[1]
        self._spans = min(triton.next_power_of_2(triton.cdiv(size, race.STEP.value)), _MOST_SPANS)
        self._settings = logits.new_zeros((MAX_ROWS, race.FIELDS.value), dtype=torch.int64)
        self.results = logits.new_zeros((MAX_ROWS, 2, MAX_LEADERS), dtype=torch.float64)  # Tokens, and their scores.

    def fill(self, draws: Sequence[Draw | None], rows: int) -> None:
        packed = bytearray().join([*map(self._pack, draws), _SKIP * (rows - len(draws))])
        upload(self._settings[:rows], np.frombuffer(packed, np.int64).reshape(rows, -1))

    def run(self, rows: int) -> None:
        logits, size, spans, lanes = self._logits[:rows], self._vocab_size, self._spans, race.LANES.value
        span = triton.cdiv(size, spans * race.STEP.value) * race.STEP.value
        marks, tops, bars = torch.empty_like(logits), logits.new_empty((rows, spans, lanes)), logits.new_empty(rows)
        found = logits.new_zeros(rows, dtype=torch.int32)
        candidates = found.new_empty((rows, lanes))
        above = logits.new_empty((rows, spans, race.WEIGHED.value + 1), dtype=torch.float64)
        row = (logits, logits.amax(1), self._settings, size)
        race.mark[(rows, spans)](*row, span, marks, tops, num_warps=8)
        race.gather[(rows, spans)](self._settings, size, span, marks, tops, bars, found, candidates, spans, num_warps=8)
        race.weigh[(rows, spans)](*row, span, found, candidates, above, num_warps=8)
        race.rank[(rows,)](*row, bars, found, candidates, above, self.results, spans, num_warps=16)

    @staticmethod
    def read(results: np.ndarray) -> list[Leaders | None]:
        """From a host copy of the first `results`."""
        tokens = results[:, 0].astype(np.int64)
        rows = zip(tokens.tolist(), results[:, 1].tolist(), (tokens >= 0).sum(1).tolist(), strict=True)
        return [Leaders(ids[:count], scores[:count]) if count else None for ids, scores, count in rows]

    def _pack(self, draw: Draw | None) -> bytes:
        if draw is None:
            return _SKIP
        if not draw.temperature:
            return _SETTINGS.pack(0, 0, MAX_LEADERS, 1, -inf, MAX_LEADERS)
        top_k = draw.top_k if draw.top_k < self._vocab_size else 0
        lanes = top_k or 2 * MAX_LEADERS  # With spares for those that top-p will take away.
        floor = log(draw.min_p) if draw.min_p else -inf
        return _SETTINGS.pack(draw.key, draw.temperature, top_k, draw.top_p, floor, lanes)
