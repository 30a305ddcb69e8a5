"""The sampler on the device, for rows that no option edits."""

import struct
from collections.abc import Sequence
from math import inf, log

import numpy as np
import torch
import triton

from foredraft.models.backends.gpu import top_tokens
from foredraft.models.backends.gpu.layout import MAX_ROWS, upload
from foredraft.models.runner import MAX_TOP_TOKENS, RowSampling, TopTokens

_MOST_SPANS = 32  # Programs for a row.
_SETTINGS = struct.Struct("<Qdqddq")
_SKIP = _SETTINGS.pack(0, 0, 0, 1, -inf, 0)


class FusedSampler:
    def __init__(self, logits: torch.Tensor) -> None:
        """`logits` is the float32 [MAX_ROWS, vocabulary] that it will read."""
        self._logits = logits
        self._vocab_size = size = logits.shape[1]
        self._spans = min(triton.next_power_of_2(triton.cdiv(size, top_tokens.STEP.value)), _MOST_SPANS)
        self._settings = logits.new_zeros((MAX_ROWS, top_tokens.FIELDS.value), dtype=torch.int64)
        self.results = logits.new_zeros((MAX_ROWS, 2, MAX_TOP_TOKENS), dtype=torch.float64)  # Tokens, and their scores.

    def fill(self, sampling: Sequence[RowSampling | None], rows: int) -> None:
        packed = bytearray().join([*map(self._pack, sampling), _SKIP * (rows - len(sampling))])
        upload(self._settings[:rows], np.frombuffer(packed, np.int64).reshape(rows, -1))

    def run(self, rows: int) -> None:
        logits, size, spans, lanes = self._logits[:rows], self._vocab_size, self._spans, top_tokens.LANES.value
        span = triton.cdiv(size, spans * top_tokens.STEP.value) * top_tokens.STEP.value
        marks, tops, bars = torch.empty_like(logits), logits.new_empty((rows, spans, lanes)), logits.new_empty(rows)
        found = logits.new_zeros(rows, dtype=torch.int32)
        candidates = found.new_empty((rows, lanes))
        above = logits.new_empty((rows, spans, top_tokens.WEIGHED.value + 1), dtype=torch.float64)
        row = (logits, logits.amax(1), self._settings, size)
        top_tokens.mark[(rows, spans)](*row, span, marks, tops, num_warps=8)
        top_tokens.gather[(rows, spans)](
            self._settings, size, span, marks, tops, bars, found, candidates, spans, num_warps=8
        )
        top_tokens.weigh[(rows, spans)](*row, span, found, candidates, above, num_warps=8)
        top_tokens.rank[(rows,)](*row, bars, found, candidates, above, self.results, spans, num_warps=16)

    @staticmethod
    def read(results: np.ndarray) -> list[TopTokens | None]:
        """From a host copy of the first `results`."""
        tokens = results[:, 0].astype(np.int64)
        rows = zip(tokens.tolist(), results[:, 1].tolist(), (tokens >= 0).sum(1).tolist(), strict=True)
        return [TopTokens(ids[:count], scores[:count]) if count else None for ids, scores, count in rows]

    def _pack(self, row: RowSampling | None) -> bytes:
        if row is None:
            return _SKIP
        if not row.temperature:
            return _SETTINGS.pack(0, 0, MAX_TOP_TOKENS, 1, -inf, MAX_TOP_TOKENS)
        top_k = row.top_k if row.top_k < self._vocab_size else 0
        lanes = top_k or 2 * MAX_TOP_TOKENS  # With spares for those that top-p will take away.
        floor = log(row.min_p) if row.min_p else -inf
        return _SETTINGS.pack(row.key, row.temperature, top_k, row.top_p, floor, lanes)
