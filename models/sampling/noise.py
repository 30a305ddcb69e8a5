"""The keyed Gumbel noise. It is part of a stored format: docs/sampler.md defines it, and golden vectors pin it.

A token's *score* is its logit plus its noise. Taking the highest score samples from the softmax of the logits (the
Gumbel-max trick), and two models that share the noise tend to take the same token.
"""

from collections.abc import Iterable
from enum import IntEnum
from math import inf, log
from typing import Any

import numpy as np

from foredraft.models.jit import kernel
from foredraft.models.sampling.truncation import BLOCK, Candidates

SAMPLER_VERSION = 1
u64 = np.uint64

_BELOW_LOG2_E = 1.44


class Stream(IntEnum):
    """Each use of randomness at a position has a stream of its own, so that the uses are independent."""

    PICK = 0  # The target's own pick, and the drafter's proposal.
    COIN = 1  # Whether the rejection rule keeps a proposal.
    RESIDUAL = 2  # Its replacement, if not.


@kernel
def child(state: Any, index: Any) -> Any:
    """Output number `index` of SplitMix64 seeded with `state`."""
    z = state + (index + u64(1)) * u64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> u64(27))) * u64(0x94D049BB133111EB)
    return z ^ (z >> u64(31))


@kernel
def _fold(state: Any, values: np.ndarray) -> Any:
    for value in values:
        state = child(state, value)
    return state


@kernel
def _uniform(bits: Any) -> float:
    return (np.float64(bits >> u64(12)) + 0.5) * 2.0**-52


@kernel
def _may_reach(threshold: float, logit: float, bits: Any) -> bool:
    """False only if the noise of these bits leaves the logit below `threshold`. It takes no logarithm, and vectorises.

    The noise is below -ln(1 - u), which is at most n ln 2 unless u starts with n one bits.
    """
    ones = (threshold - logit) * _BELOW_LOG2_E
    ones = ones if ones < 52 else 52.0  # The uniform has no more. This also catches the NaN of -inf less -inf.
    ones = ones if ones > 0 else 0.0
    return (~bits >> u64(1)) >> u64(63 - np.int32(ones)) == u64(0)


@kernel
def _score(threshold: float, logit: float, noisy: bool, key: Any, token: int) -> float:
    """The token's score. If that is below `threshold`, it may be given as -inf."""
    if not noisy:
        return logit
    bits = child(key, u64(token))
    return logit - log(-log(_uniform(bits))) if _may_reach(threshold, logit, bits) else -inf


@kernel
def _any_may_reach(threshold: float, tokens: np.ndarray, logits: np.ndarray, noisy: bool, key: Any) -> bool:
    """False only if all of these tokens score below `threshold`."""
    hopeful = 0
    if noisy:
        for index in range(logits.size):
            hopeful += _may_reach(threshold, logits[index], child(key, u64(np.uint32(tokens[index]))))
    else:
        for index in range(logits.size):
            hopeful += logits[index] >= threshold
    return hopeful > 0


@kernel
def select_top(
    tokens: np.ndarray, logits: np.ndarray, noisy: bool, key: Any, best: np.ndarray, scores: np.ndarray
) -> int:
    """Fill `best` and `scores` with the tokens that score highest, best first, and return how many were found."""
    count = 0
    threshold = -inf  # The score to beat: the last on the list, once that is full.
    for start in range(0, logits.size, BLOCK):
        end = min(start + BLOCK, logits.size)
        if not _any_may_reach(threshold, tokens[start:end], logits[start:end], noisy, key):
            continue
        for index in range(start, end):
            score = _score(threshold, logits[index], noisy, key, tokens[index])
            if score > threshold:
                place = min(count, best.size - 1)
                while place and scores[place - 1] < score:  # Strictly, so that among equals the first stays ahead.
                    best[place], scores[place] = best[place - 1], scores[place - 1]
                    place -= 1
                best[place], scores[place] = tokens[index], score
                count = min(count + 1, best.size)
                threshold = scores[-1] if count == best.size else -inf
    return count


@kernel
def _count_ahead(tokens: np.ndarray, logits: np.ndarray, noisy: bool, key: Any, own: int, limit: int) -> int:
    """How many candidates rank ahead of the one at the index `own`. Counting ends at `limit`."""
    own_score = _score(-inf, logits[own], noisy, key, tokens[own])
    ahead = 0
    for index in range(logits.size):
        score = _score(own_score, logits[index], noisy, key, tokens[index])
        if score > own_score or (score == own_score and index < own):
            ahead += 1
            if ahead == limit:
                break
    return ahead


def fold(state: int, values: Iterable[int]) -> int:
    """Hash `values` into `state`, one at a time. The hash of a text is `fold(0, tokens)`."""
    return int(_fold(u64(state), np.fromiter(values, u64)))


def make_key(seed: int, choice: int, stream: Stream, history: int) -> int:
    """The key of the noise at one position. `history` is the hash of the text before it."""
    return fold(0, (seed, choice, stream, history))


def uniform(key: int, token: int) -> float:
    """The token's uniform number under `key`, strictly between 0 and 1."""
    return float(_uniform(u64(fold(key, (token,)))))


def gumbel(key: int, token: int) -> float:
    """The token's noise under `key`."""
    return -log(-log(uniform(key, token)))


def top_tokens(candidates: Candidates, key: int | None, count: int) -> tuple[list[int], list[float]]:
    """The `count` tokens with the highest scores, best first, and those scores.

    Without a key there is no noise. Ties go to the earlier candidate, and a token at -inf is left out.
    """
    best, scores = np.empty(count, np.int64), np.empty(count, np.float64)
    found = select_top(*candidates, key is not None, u64(key or 0), best, scores)
    return best[:found].tolist(), scores[:found].tolist()


def is_among_top(candidates: Candidates, key: int | None, count: int, index: int) -> bool:
    """Whether `top_tokens` would list the allowed candidate at `index`, in a time that does not grow with `count`."""
    return _count_ahead(*candidates, key is not None, u64(key or 0), index, count) < count
