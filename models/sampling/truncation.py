"""Top-k, top-p and min-p. Each edits processed logits in place: float64, the highest 0, and -inf for what is cut."""

from math import inf, log

import numpy as np

from foredraft.decoding.request import Sampling
from foredraft.models.runner import RowSampling


def truncate(logits: np.ndarray, sampling: Sampling | RowSampling) -> None:
    """Apply all three, in the order of docs/sampler.md."""
    if 0 < sampling.top_k < len(logits):
        keep_highest(logits, sampling.top_k)
    if sampling.top_p < 1:
        keep_highest(logits, _nucleus_size(logits, sampling.top_p))
    if sampling.min_p:
        logits[logits < log(sampling.min_p)] = -inf


def keep_highest(logits: np.ndarray, count: int) -> None:
    """Forbid all but `count` tokens. Among equals the lowest ids stay."""
    lowest_kept = np.partition(logits, -count)[-count]
    tied = np.flatnonzero(logits == lowest_kept)
    room_for_tied = count - np.count_nonzero(logits > lowest_kept)
    logits[tied[room_for_tied:]] = -inf
    logits[logits < lowest_kept] = -inf


def _nucleus_size(logits: np.ndarray, mass: float) -> int:
    """How many of the likeliest tokens it takes to reach `mass`."""
    weights = np.exp(logits[logits > -inf])
    total = weights.sum()
    # All the tokens below this weight together hold less than what may be cut, so they need no sorting.
    negligible = min(total * (1 - mass) / len(weights), 1)
    heaviest_first = np.sort(weights[weights >= negligible])[::-1]
    return min(int(np.searchsorted(np.cumsum(heaviest_first), mass * total)) + 1, len(heaviest_first))
