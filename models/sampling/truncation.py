"""Top-k, top-p and min-p. Each takes the candidates at a position, and returns those that stay.

Sorting a vocabulary takes too long, and `np.partition` degenerates on equal values. So the logits are counted into
bins, and only the bin in which the cut falls is sorted.
"""

from functools import lru_cache
from math import inf, log
from typing import NamedTuple

import numpy as np

from foredraft.decoding.request import Sampling
from foredraft.models.jit import kernel
from foredraft.models.runner import RowSampling
from foredraft.models.sampling.exponentials import RELATIVE_ERROR, SHORT_ROW, estimate_exp

# A logit's bin is its binary exponent and the next 6 bits, from -2**-16 down to -2**48. So the bins suit any
# temperature. What is higher goes into the first, and what is lower into the last.
_BIN_SHIFT = 52 - 6
_FIRST_BIN = (1023 - 16) << 6
_BINS = 64 << 6
BLOCK = 64  # So many logits are compared at once, and passed over together if none is wanted.


class Candidates(NamedTuple):
    """The tokens that may still be picked at a position. All others are forbidden."""

    tokens: np.ndarray  # int32. Among equal logits, the one that comes first here ranks first.
    logits: np.ndarray  # float64, one for each token: the highest is 0, and -inf forbids its token too.

    @classmethod
    def of_row(cls, logits: np.ndarray) -> "Candidates":
        """The whole vocabulary, in the order of its ids."""
        return cls(_all_tokens(len(logits)), logits)


class _Cut(NamedTuple):
    """Where a ranking ends."""

    lowest: float  # The lowest logit that stays,
    ties: int  # and how many of the tokens that have it do.

    @classmethod
    def after(cls, ranked: np.ndarray, count: int) -> "_Cut":
        """The cut that keeps the first `count` of these logits, which are in descending order."""
        lowest = ranked[count - 1]
        return cls(float(lowest), int(np.count_nonzero(ranked[:count] == lowest)))


class _Histogram:
    """The tokens' weights, added up by the bins of their logits. Without `weights`, each token counts as 1."""

    def __init__(self, logits: np.ndarray, weights: np.ndarray | None) -> None:
        self._logits = logits
        self._bins, totals = np.empty(len(logits), np.uint16), np.zeros(_BINS)
        _fill_bins(logits, weights, self._bins, totals)
        self._running = np.cumsum(totals)  # From the highest logits down.
        self.total = float(self._running[-1])

    def bin_that_reaches(self, goal: float) -> tuple[np.ndarray, float]:
        """The logits, in descending order, of the bin where the running total reaches `goal`; and the total above."""
        index = int(np.searchsorted(self._running, goal))
        members = self._logits[np.flatnonzero(self._bins == index)]
        return _descending(members), float(self._running[index - 1]) if index else 0.0


def truncate(candidates: Candidates, sampling: Sampling | RowSampling) -> Candidates:
    """Apply all three, in the order of docs/sampler.md."""
    if sampling.top_k:
        candidates = keep_highest(candidates, sampling.top_k)
    if sampling.top_p < 1:
        logits = candidates.logits
        estimated = _estimate_nucleus(logits, sampling.top_p) if len(logits) > SHORT_ROW else None
        candidates = _keep(candidates, estimated or _nucleus(logits, sampling.top_p))
    if sampling.min_p:
        candidates = _keep(candidates, _Cut(log(sampling.min_p), ties=len(candidates.tokens)))
    return candidates


def keep_highest(candidates: Candidates, count: int) -> Candidates:
    """The `count` candidates with the highest logits, in their order."""
    logits = candidates.logits
    if count >= len(logits):
        return candidates
    if len(logits) <= SHORT_ROW:
        return _keep(candidates, _Cut.after(_descending(logits), count))
    ranked, above = _Histogram(logits, weights=None).bin_that_reaches(count)
    return _keep(candidates, _Cut.after(ranked, count - int(above)))


def without_forbidden(candidates: Candidates) -> Candidates:
    """The candidates that are not at -inf."""
    return _keep(candidates, _Cut(-inf, ties=0))


def _nucleus(logits: np.ndarray, mass: float) -> _Cut:
    """The cut after the fewest likeliest tokens that reach `mass`. The rounding of these sums is the definition."""
    allowed = logits[logits > -inf]
    weights = np.exp(allowed)
    total = weights.sum()
    # All the tokens below this weight together hold less than what may be cut, so they need no sorting.
    is_heavy = weights >= min(total * (1 - mass) / len(weights), 1)
    running = np.cumsum(_descending(weights[is_heavy]))
    count = min(int(np.searchsorted(running, mass * total)) + 1, len(running))
    return _Cut.after(_descending(allowed[is_heavy]), count)


def _estimate_nucleus(logits: np.ndarray, mass: float) -> _Cut | None:
    """What `_nucleus` returns, from estimated weights. None if the cut is so close that rounding could move it."""
    histogram = _Histogram(logits, estimate_exp(logits))
    goal = mass * histogram.total
    ranked, above = histogram.bin_that_reaches(goal)
    running = above + np.cumsum(np.exp(ranked))
    # In any order, a sum of n terms is off by less than n * 2**-53 of it. Both functions compare two such sums.
    doubt = 4 * (len(logits) * 2.0**-53 + RELATIVE_ERROR) * histogram.total
    earliest, latest = np.searchsorted(running, [goal - doubt, goal + doubt])
    may_end_in_a_higher_bin = above > 0 and above >= goal - doubt
    if may_end_in_a_higher_bin or earliest != latest or latest == len(ranked):
        return None
    return _Cut.after(ranked, int(latest) + 1)


def _keep(candidates: Candidates, cut: _Cut) -> Candidates:
    tokens, logits = np.empty_like(candidates.tokens), np.empty_like(candidates.logits)
    kept = _copy_kept(*candidates, *cut, tokens, logits)
    return Candidates(tokens[:kept], logits[:kept])


def _descending(values: np.ndarray) -> np.ndarray:
    return -np.sort(-values)


@lru_cache(4)
def _all_tokens(vocab_size: int) -> np.ndarray:
    return np.arange(vocab_size, dtype=np.int32)


@kernel
def _fill_bins(logits: np.ndarray, weights: np.ndarray | None, bins: np.ndarray, totals: np.ndarray) -> None:
    """Write each logit's bin to `bins`, and add its weight to that entry of `totals`."""
    for place in range(logits.size):  # Apart from the second loop, so that it vectorises.
        leading_bits = np.float64(abs(logits[place])).view(np.int64) >> _BIN_SHIFT
        bins[place] = min(max(leading_bits - _FIRST_BIN, 0), _BINS - 1)
    for place in range(logits.size):
        totals[bins[place]] += 1.0 if weights is None else weights[place]


@kernel
def _copy_kept(
    tokens: np.ndarray, logits: np.ndarray, lowest: float, ties: int, kept_tokens: np.ndarray, kept_logits: np.ndarray
) -> int:
    """Copy what a cut keeps to the start of the last two arrays, and return how many tokens that is."""
    kept = 0
    for start in range(0, logits.size, BLOCK):
        block, block_tokens, wanted = logits[start : start + BLOCK], tokens[start : start + BLOCK], 0
        for place in range(block.size):
            wanted += block[place] >= lowest
        if wanted:
            # Each is written, and overwritten unless it counts: a branch would be mispredicted half of the time.
            for place in range(block.size):
                logit = block[place]
                kept_tokens[np.uint64(kept)], kept_logits[np.uint64(kept)] = block_tokens[place], logit
                kept += logit > lowest
                if logit == lowest and ties:
                    kept, ties = kept + 1, ties - 1
    return kept
