"""What a row's logprobs take from the whole vocabulary: the sum of its exponentials, and its highest raw logits.

Both depend on the row alone, and not on its settings or on who picks its token. The one sum has a fixed order.
"""

from collections.abc import Sequence
from math import log

import numpy as np
import torch
import triton
import triton.language as tl

from foredraft.models.backends.gpu.candidates import LANES, RIVALS, STEP, Spans, find_candidates, greedy_settings
from foredraft.models.backends.gpu.estimates import FIELDS, load_logits, read_cuts
from foredraft.models.backends.gpu.layout import MAX_ROWS, upload
from foredraft.models.backends.gpu.top_tokens import TOP
from foredraft.models.runner import MAX_DEVICE_LOGPROBS, RawSummary, RowSampling

_MOST = tl.constexpr(MAX_DEVICE_LOGPROBS)
# A row's results: the sum, or 0 if it has none; the peak; the pick's logit; the likeliest tokens; and their logits.
_TOKENS, _LOGITS = tl.constexpr(3), tl.constexpr(3 + _MOST.value)
_RESULTS = tl.constexpr(3 + 2 * _MOST.value)


class RawSummaries:
    def __init__(self, logits: torch.Tensor, top_tokens: torch.Tensor) -> None:
        """`top_tokens` is where `rank_rows` will have left its results."""
        self._logits, self._top_tokens = logits, top_tokens
        self._settings = logits.new_zeros((MAX_ROWS, FIELDS.value), dtype=torch.int32)
        self.results = logits.new_zeros((MAX_ROWS, _RESULTS.value))

    def fill(self, sampling: Sequence[RowSampling | None], rows: int) -> None:
        counts = [max(row.logprobs, 1) if row and row.logprobs is not None else 0 for row in sampling]
        packed = bytearray().join([*map(greedy_settings, counts), greedy_settings(0) * (rows - len(counts))])
        upload(self._settings[:rows], np.frombuffer(packed, np.int32).reshape(rows, -1))

    def run(self, rows: int) -> None:
        logits, size = self._logits[:rows], self._logits.shape[1]
        spans, found = Spans.of(size), find_candidates(logits, self._settings)
        common = (logits, self._settings, size, found.peaks, logits.new_empty((rows, spans.number)))
        _sum_exp[(rows, spans.number)](*common, spans.length, num_warps=8)
        _summarize[(rows,)](
            *common, found.counts, found.tokens, self._top_tokens, self.results, spans.number, num_warps=8
        )

    @staticmethod
    def read(result: np.ndarray, alternatives: int) -> RawSummary | None:
        """Reads a host copy of a row of `results`. None if the logits are not finite, or too many of them tie."""
        values = result.tolist()
        total, peak, pick_logit = values[: _TOKENS.value]
        if not total:
            return None
        pairs = zip(values[_TOKENS.value :][:alternatives], values[_LOGITS.value :], strict=False)
        return RawSummary(peak, log(total), pick_logit, [(int(token), logit) for token, logit in pairs if token >= 0])


@triton.jit
def _sum_exp(logits, settings, size, peaks, sums, span):
    row, part = tl.program_id(0), tl.program_id(1)
    _top_k, _top_p, _floor, lanes = read_cuts(settings, row)
    if lanes > 0:
        peak, total = tl.load(peaks + row), tl.full((STEP,), 0, tl.float32)
        for first in range(part * span, tl.minimum((part + 1) * span, size), STEP):
            token = first + tl.arange(0, STEP)
            total += tl.exp(load_logits(logits, row, size, token, token < size) - peak)
        tl.store(sums + row * tl.num_programs(1) + part, tl.sum(total, 0))


@triton.jit
def _summarize(logits, settings, size, peaks, sums, counts, candidates, top_tokens, results, SPANS: tl.constexpr):
    row, lane, slot = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, _MOST)
    _top_k, _top_p, _floor, lanes = read_cuts(settings, row)
    own, peak, count = results + row * _RESULTS, tl.load(peaks + row), tl.load(counts + row)
    total = tl.full((), 0, tl.float32)
    if (lanes > 0) & (count <= LANES) & (tl.abs(peak) < float("inf")):
        total = tl.sum(tl.load(sums + row * SPANS + tl.arange(0, SPANS)), 0)
        pick = tl.load(top_tokens + 2 * TOP * row).to(tl.int32)
        tl.store(own + 1, peak)
        tl.store(own + 2, load_logits(logits, row, size, pick, pick >= 0))

        real = lane < count
        token = tl.load(candidates + row * LANES + lane, real, 0)
        logit = load_logits(logits, row, size, token, real)
        place = tl.full((LANES,), 0, tl.int32)
        for first in range(0, count, RIVALS):
            rival = first + tl.arange(0, RIVALS)
            rival_logit, rival_token = tl.gather(logit, rival, 0)[None, :], tl.gather(token, rival, 0)[None, :]
            wins_tie = (rival_logit == logit[:, None]) & (rival_token < token[:, None])
            place += tl.sum(((rival_logit > logit[:, None]) | wins_tie).to(tl.int32), 1)
        chosen = (place[None, :] == slot[:, None]) & real[None, :]
        tl.store(own + _TOKENS + slot, tl.max(tl.where(chosen, token[None, :], -1), 1).to(tl.float32))
        tl.store(own + _LOGITS + slot, tl.sum(tl.where(chosen, logit[None, :], 0.0), 1))
    tl.store(own, total)
