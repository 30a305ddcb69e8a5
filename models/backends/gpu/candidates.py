"""The kernels that narrow a row down to its candidates, without sorting it.

Each token gets a *mark*: its processed logit under top-k, and else its score. The highest marks of LANES interleaved
sets of tokens give a *bar* that enough tokens clear, and few more. Those are the candidates.
"""

from math import inf, log
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.models.backends.gpu.estimates import (
    SETTINGS,
    at_least,
    at_most,
    gumbel,
    load_logits,
    noise_bits,
    read_cuts,
    read_noise,
    read_scaling,
)
from foredraft.models.runner import MAX_DEVICE_TOP_K, MAX_TOP_TOKENS, RowSampling

LANES = tl.constexpr(2 * MAX_DEVICE_TOP_K)  # Also the most candidates. Half the lanes let about 90 tokens through.
STEP = tl.constexpr(8 * LANES.value)  # Tokens that a program takes at once.
RIVALS = tl.constexpr(16)  # The candidates that all others are compared with at once. All of them would spill.
_MOST_SPANS = 32


class Spans(NamedTuple):
    """How a row is divided among programs. It follows from the vocabulary alone, and so does the order of every sum."""

    number: int  # A power of two.
    length: int  # A multiple of STEP.

    @classmethod
    def of(cls, vocab_size: int) -> "Spans":
        number = min(triton.next_power_of_2(triton.cdiv(vocab_size, STEP.value)), _MOST_SPANS)
        return cls(number, triton.cdiv(vocab_size, number * STEP.value) * STEP.value)


class Candidates(NamedTuple):
    peaks: torch.Tensor  # [rows]: the highest logit, or NaN if there is one.
    bars: torch.Tensor  # [rows]: every other token has a lower mark, or -inf.
    counts: torch.Tensor  # [rows]. Above LANES, some are missing.
    tokens: torch.Tensor  # [rows, LANES], in an order that varies from run to run.


def greedy_settings(count: int, magnitude: float = 0.0) -> bytes:
    """The settings under which a row's candidates hold its `count` highest logits. With 0 the row is left alone."""
    return SETTINGS.pack(0, False, 1, count, inf, -inf, magnitude, count)


def noisy_settings(row: RowSampling, vocab_size: int, magnitude: float) -> bytes:
    """The settings of a row whose temperature is above 0."""
    top_k = row.top_k if row.top_k < vocab_size else 0
    lanes = top_k or 2 * MAX_TOP_TOKENS  # With spares for those that top-p will take away.
    floor = log(row.min_p) if row.min_p else -inf
    top_p = row.top_p if row.top_p < 1 else inf  # Not 1, to which a top-p that cuts can round.
    return SETTINGS.pack(row.key, True, 1 / row.temperature, top_k, top_p, floor, magnitude, lanes)


def find_candidates(logits: torch.Tensor, settings: torch.Tensor) -> Candidates:
    rows, size = logits.shape
    spans, tops = Spans.of(size), logits.new_empty((rows, _MOST_SPANS, LANES.value))
    counts = logits.new_zeros(rows, dtype=torch.int32)
    found = Candidates(logits.amax(1), logits.new_empty(rows), counts, counts.new_empty((rows, LANES.value)))
    common = (logits, settings, size, spans.length, tops)
    _top_marks[(rows, spans.number)](*common, found.peaks, num_warps=8)
    _gather[(rows, spans.number)](*common, *found, spans.number, num_warps=8)
    return found


@triton.jit
def _marks(logit, token, peak, scale, error, key, top_k, floor):
    """A token that min-p surely cuts needs no score, and is marked -inf."""
    mark = (logit - peak) * scale
    if top_k == 0:
        mark = tl.where(at_most(mark, error) >= floor, mark + gumbel(noise_bits(key, token)), float("-inf"))
    return mark


@triton.jit
def _top_marks(logits, settings, size, span, tops, peaks):
    """Writes the highest mark of each lane in this span."""
    row, part = tl.program_id(0), tl.program_id(1)
    top_k, _top_p, floor, lanes = read_cuts(settings, row)
    if lanes > 0:
        key, _noisy = read_noise(settings, row)
        peak, scale, error, _exact = read_scaling(settings, peaks, row)
        lane = tl.arange(0, LANES)
        top = tl.full((STEP // LANES, LANES), float("-inf"), tl.float32)
        for first in range(part * span, tl.minimum((part + 1) * span, size), STEP):
            token = first + tl.arange(0, STEP // LANES)[:, None] * LANES + lane[None, :]
            logit = load_logits(logits, row, size, token, token < size)
            top = tl.maximum(top, _marks(logit, token, peak, scale, error, key, top_k, floor))
        tl.store(tops + (row * tl.num_programs(1) + part) * LANES + lane, tl.max(top, 0))


@triton.jit
def _gather(logits, settings, size, span, tops, peaks, bars, counts, tokens, SPANS: tl.constexpr):
    """Sets the bar, and lists this span's tokens that clear it. To mark them again is as cheap as to keep the marks."""
    row, part = tl.program_id(0), tl.program_id(1)
    top_k, _top_p, floor, lanes = read_cuts(settings, row)
    if lanes > 0:
        key, _noisy = read_noise(settings, row)
        peak, scale, error, _exact = read_scaling(settings, peaks, row)
        lane = tl.arange(0, LANES)
        top = tl.max(tl.load(tops + (row * SPANS + tl.arange(0, SPANS)[:, None]) * LANES + lane[None, :]), 0)
        higher = tl.sum((top[None, :] > top[:, None]).to(tl.int32), 1)
        lowest = tl.min(tl.where(higher < lanes, top, float("inf")), 0)
        # Three half-widths lower, so that the tokens which set the bar are surely above all that miss it.
        bar = at_least(at_least(at_least(lowest, error), error), error)
        if part == 0:
            tl.store(bars + row, bar)
        for first in range(part * span, tl.minimum((part + 1) * span, size), STEP):
            token = first + tl.arange(0, STEP)
            logit = load_logits(logits, row, size, token, token < size)
            mark = _marks(logit, token, peak, scale, error, key, top_k, floor)
            clears = (mark >= bar) & (mark > float("-inf"))
            place = tl.atomic_add(counts + row + 0 * token, 1, clears, sem="relaxed")
            tl.store(tokens + row * LANES + place, token, clears & (place < LANES))
