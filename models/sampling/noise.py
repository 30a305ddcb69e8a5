"""The keyed Gumbel noise. It is part of a stored format: docs/sampler.md defines it, and golden vectors pin it.

A token's *score* is its logit plus its noise. Taking the highest score samples from the softmax of the logits (the
Gumbel-max trick), and two models that share the noise tend to take the same token.
"""

from collections.abc import Iterable
from enum import IntEnum
from math import inf, log
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from foredraft.models.jit import kernel

SAMPLER_VERSION = 1
u64 = np.uint64

_NOISE_BOUND = 37  # The largest uniform is 1 - 2**-53, whose noise is 36.7.
_ABOVE_LN_2 = 0.7


class Stream(IntEnum):
    """Each use of randomness at a position has a stream of its own, so that the uses are independent."""

    PICK = 0  # The target's own pick, and the drafter's proposal.
    COIN = 1  # Whether the rejection rule keeps a proposal.
    RESIDUAL = 2  # Its replacement, if not.


@kernel
def _child(state: Any, index: Any) -> Any:
    """Output number `index` of SplitMix64 seeded with `state`."""
    z = state + (index + u64(1)) * u64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> u64(27))) * u64(0x94D049BB133111EB)
    return z ^ (z >> u64(31))


@kernel
def _fold(state: Any, values: np.ndarray) -> Any:
    for value in values:
        state = _child(state, value)
    return state


@kernel
def _uniform(bits: Any) -> float:
    return (np.float64(bits >> u64(12)) + 0.5) * 2.0**-52


@kernel
def _select_top(logits: np.ndarray, noisy: bool, key: Any, tokens: np.ndarray, scores: np.ndarray) -> int:
    """Fill `tokens` and `scores` with the highest scores, best first, and return how many were found.

    Logarithms are most of the cost, so a token gets its noise only if two cheap bounds leave it a chance.
    """
    count = 0
    threshold = -inf  # The score to beat: the last on the list, once that is full.
    for token in range(logits.size):
        score = logits[token]
        if noisy and score + _NOISE_BOUND > threshold:
            bits = _child(key, u64(token))
            # The noise is below -ln(1 - u), and if u starts with n one bits, that is at most (n + 1) ln 2.
            leading_ones = leading_zeros(~bits)
            if score + _ABOVE_LN_2 * (leading_ones + u64(1)) <= threshold:
                continue
            score -= log(-log(_uniform(bits)))
        if score > threshold:
            place = min(count, tokens.size - 1)
            while place and scores[place - 1] < score:  # Strictly, so that among equals the lower id stays ahead.
                tokens[place], scores[place] = tokens[place - 1], scores[place - 1]
                place -= 1
            tokens[place], scores[place] = token, score
            count = min(count + 1, tokens.size)
            threshold = scores[-1] if count == tokens.size else -inf
    return count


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


def gumbels(key: int, tokens: np.ndarray) -> np.ndarray:
    """The noise of a few tokens at once. NumPy runs the kernels' own source."""
    return -np.log(-np.log(_uniform.py_func(_child.py_func(u64(key), tokens.astype(u64)))))


def top_tokens(logits: np.ndarray, key: int | None, count: int) -> tuple[list[int], list[float]]:
    """The `count` tokens with the highest scores, best first, and those scores.

    `logits` is float64. Without a key there is no noise. Ties go to the lowest id, and a token at -inf is left out.
    """
    tokens, scores = np.empty(count, np.int64), np.empty(count, np.float64)
    found = _select_top(logits, key is not None, u64(key or 0), tokens, scores)
    return tokens[:found].tolist(), scores[:found].tolist()
