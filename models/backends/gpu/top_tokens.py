"""The kernels that rank a row's candidates into its top tokens, as docs/sampler.md defines them.

What top-k and top-p make of a candidate depends only on the tokens ahead of it, which are counted or weighed. Values
are intervals (see estimates.py), so each question is asked twice: is it *surely* so, and *may* it be so? The list of
top tokens ends at the first place where the answers differ. If that is the pick, the host samples the row itself.
"""

import torch
import triton
import triton.language as tl

from foredraft.models.backends.gpu.candidates import LANES, RIVALS, Spans, find_candidates
from foredraft.models.backends.gpu.estimates import (
    EPSILON,
    NOISE_ERROR,
    at_least,
    at_most,
    gumbel,
    load_logits,
    noise_bits,
    read_cuts,
    read_noise,
    read_scaling,
)
from foredraft.models.runner import MAX_TOP_TOKENS

TOP = tl.constexpr(MAX_TOP_TOKENS)
_WEIGHED, _COLUMNS = tl.constexpr(32), tl.constexpr(128)  # The candidates and the tokens that top-p weighs at once.
_MASSES = tl.constexpr(2 * _WEIGHED.value + 1)  # Of a span: surely ahead of each candidate, maybe ahead, and in all.
_MAX_ERROR = tl.constexpr(1 / 16)  # `_mass_slack` holds up to here. A peak that is not finite is beyond it too.
_LOWEST_SCORE = tl.constexpr(-1e30)  # A token that overflowed to -inf scores lower than this on the host.


def rank_rows(logits: torch.Tensor, settings: torch.Tensor, results: torch.Tensor) -> None:
    """Writes each row's top tokens and their scores to `results`, float32 [rows, 2, TOP]. -1 ends the tokens."""
    rows, size = logits.shape
    spans, found = Spans.of(size), find_candidates(logits, settings)
    masses = logits.new_empty((rows, spans.number, _MASSES.value))
    common = (logits, settings, size, found.peaks, found.counts, found.tokens, masses)
    _weigh[(rows, spans.number)](*common, spans.length, num_warps=8)
    _rank[(rows,)](*common, found.bars, results, spans.number, num_warps=4)


@triton.jit
def _weigh(logits, settings, size, peaks, counts, candidates, masses, span):
    """Writes this span's masses, for top-p without top-k. A mass is a sum of exponentials of processed logits."""
    row, part = tl.program_id(0), tl.program_id(1)
    top_k, top_p, _floor, lanes = read_cuts(settings, row)
    if (lanes > 0) & (top_k == 0) & (top_p <= 1):
        peak, scale, error, _exact = read_scaling(settings, peaks, row)
        lane = tl.arange(0, _WEIGHED)
        real = lane < tl.load(counts + row)
        candidate = tl.load(candidates + row * LANES + lane, real, 0)
        height = (load_logits(logits, row, size, candidate, real) - peak) * scale
        low, high = at_least(height, error)[:, None], at_most(height, error)[:, None]
        surely_ahead = tl.full((_WEIGHED, _COLUMNS), 0, tl.float32)
        maybe_ahead = tl.full((_WEIGHED, _COLUMNS), 0, tl.float32)
        whole = tl.full((_COLUMNS,), 0, tl.float32)
        for first in range(part * span, tl.minimum((part + 1) * span, size), _COLUMNS):
            token = first + tl.arange(0, _COLUMNS)
            x = (load_logits(logits, row, size, token, token < size) - peak) * scale
            weight, other = tl.exp(x), token[None, :] != candidate[:, None]
            whole += weight
            surely_ahead += tl.where(at_least(x, error)[None, :] > high, weight[None, :], 0.0)
            maybe_ahead += tl.where((at_most(x, error)[None, :] >= low) & other, weight[None, :], 0.0)
        own = masses + (row * tl.num_programs(1) + part) * _MASSES
        tl.store(own + lane, tl.sum(surely_ahead, 1))
        tl.store(own + _WEIGHED + lane, tl.sum(maybe_ahead, 1))
        tl.store(own + 2 * _WEIGHED, tl.sum(whole, 0))


@triton.jit
def _mass_slack(error, size):
    """The factor by which the ratio of two masses can be off.

    A mass is 0, or holds a weight of about 1, so tokens below -32 add nothing that counts. Any other weight is off by
    `error` and 37 EPSILON of itself, with a card's fast exponential. A term then passes through at most size / 4096 +
    160 sums, in whatever order. If each mass is within a factor e**a, the ratio is within e**2a, which is below 1 + 3a.
    """
    return 1 + 3 * (error + EPSILON * (48 + size * 2.0**-15))


@triton.jit
def _sum_ahead(amount, value, error, ties, token, count):
    """Returns for each candidate the `amount` of those that surely rank ahead of it by `value`, and of those that may.

    Two candidates that are equal in `ties` have equal values on the host too, and the lower id is ahead.
    """
    low, high = at_least(value, error)[:, None], at_most(value, error)[:, None]
    least, most = tl.full((LANES,), 0, tl.float32), tl.full((LANES,), 0, tl.float32)
    for first in range(0, count, RIVALS):
        rival = first + tl.arange(0, RIVALS)
        rival_value, rival_token = tl.gather(value, rival, 0)[None, :], tl.gather(token, rival, 0)[None, :]
        rival_amount = tl.where(rival < count, tl.gather(amount, rival, 0), 0.0)[None, :]
        tied = tl.gather(ties, rival, 0)[None, :] == ties[:, None]
        wins_tie = rival_token < token[:, None]
        surely = tl.where(tied, wins_tie, at_least(rival_value, error) > high)
        maybe = tl.where(tied, wins_tie, at_most(rival_value, error) >= low) & (rival_token != token[:, None])
        least += tl.sum(tl.where(surely, rival_amount, 0.0), 1)
        most += tl.sum(tl.where(maybe, rival_amount, 0.0), 1)
    return least, most


@triton.jit
def _rank(logits, settings, size, peaks, counts, candidates, masses, bars, results, SPANS: tl.constexpr):
    row, lane, slot = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, TOP)
    top_k, top_p, floor, lanes = read_cuts(settings, row)
    peak, scale, error, exact = read_scaling(settings, peaks, row)
    top_ids, top_scores = tl.full((TOP,), -1, tl.int32), tl.full((TOP,), 0, tl.float32)
    count = tl.load(counts + row)
    room = tl.where((top_k == 0) & (top_p <= 1), _WEIGHED, LANES)
    if (lanes > 0) & (count <= room) & (tl.abs(peak) < float("inf")) & (error < _MAX_ERROR):
        key, noisy = read_noise(settings, row)
        real, bar = lane < count, tl.load(bars + row)
        token = tl.load(candidates + row * LANES + lane, real, 0)
        logit = load_logits(logits, row, size, token, real)
        x = (logit - peak) * scale
        ties = tl.where(exact, logit, float("nan"))  # Logits that were rounded tie with nothing.
        score_error = error + tl.where(noisy, NOISE_ERROR, 0.0)
        surely_kept, maybe_kept = at_least(x, error) >= floor, real & (at_most(x, error) >= floor)

        # The least and the most of the mass that is ahead of each candidate, and of the whole mass.
        least_ahead, most_ahead = tl.full((LANES,), 0, tl.float32), tl.full((LANES,), 0, tl.float32)
        least_whole, most_whole = tl.full((), 1, tl.float32), tl.full((), 1, tl.float32)
        outsider = at_most(bar, score_error)  # The most that a token which is no candidate can score.
        if top_k > 0:
            place, last_place = _sum_ahead(real.to(tl.float32), x, error, ties, token, count)
            surely_kept, maybe_kept = surely_kept & (last_place < top_k), maybe_kept & (place < top_k)
            if top_p <= 1:
                weight = tl.exp(x)
                least_ahead, most_ahead = _sum_ahead(weight, x, error, ties, token, count)
                least_whole = tl.sum(tl.where(last_place < top_k, weight, 0.0), 0)
                most_whole = tl.sum(tl.where(place < top_k, weight, 0.0), 0)
            # Top-k cuts all outsiders, if k candidates are surely above them.
            above_bar = tl.sum((at_least(x, error) > at_most(bar, error)).to(tl.int32), 0)
            outsider = tl.where((above_bar >= top_k) | (bar == float("-inf")), float("-inf"), float("inf"))
        elif top_p <= 1:
            own = masses + (row * SPANS + tl.arange(0, SPANS)) * _MASSES
            least_ahead = tl.sum(tl.load(own[:, None] + lane[None, :], real[None, :], 0.0), 0)
            most_ahead = tl.sum(tl.load(own[:, None] + _WEIGHED + lane[None, :], real[None, :], 0.0), 0)
            least_whole = tl.sum(tl.load(own + 2 * _WEIGHED), 0)
            most_whole = least_whole
        if top_p <= 1:  # It keeps a token if the mass ahead is less than its share of the whole.
            slack = _mass_slack(error, size)
            surely_kept &= most_ahead * slack < top_p * least_whole
            maybe_kept &= least_ahead <= top_p * most_whole * slack

        score = x
        if noisy:
            score, ties = x + gumbel(noise_bits(key, token)), tl.full((LANES,), float("nan"), tl.float32)
        score = tl.where(maybe_kept, score, float("-inf"))
        place, last_place = _sum_ahead(maybe_kept.to(tl.float32), score, score_error, ties, token, count)
        beats_outsiders = at_least(score, score_error) > tl.maximum(outsider, _LOWEST_SCORE)
        settled = surely_kept & (place == last_place) & beats_outsiders
        listed = tl.min(tl.where(maybe_kept & ~settled, place, TOP), 0)
        chosen = (place[None, :] == slot[:, None]) & (maybe_kept & (place < listed))[None, :]
        top_ids = tl.max(tl.where(chosen, token[None, :], -1), 1)
        top_scores = tl.sum(tl.where(chosen, score[None, :], 0.0), 1)
    tl.store(results + 2 * TOP * row + slot, top_ids.to(tl.float32))
    tl.store(results + 2 * TOP * row + TOP + slot, top_scores)
