"""The keyed Gumbel noise. It is part of a stored format: docs/sampler.md defines it, and golden vectors pin it."""

from collections.abc import Iterable
from enum import IntEnum
from math import inf, log
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from foredraft.models.jit import kernel

SAMPLER_VERSION = 1
u64 = np.uint64


class Stream(IntEnum):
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
def _race(logits: np.ndarray, noisy: bool, key: Any, tokens: np.ndarray, scores: np.ndarray) -> int:
    """Fill `tokens` and `scores` with the leaders, best first; returns how many there are."""
    count, bar = 0, -inf
    for token in range(logits.size):
        score = logits[token]
        if noisy and score + 37 > bar:  # The noise never reaches 37.
            bits = _child(key, u64(token))
            # It is also below -log(1 - u), which the leading ones of u bound. Few tokens get as far as a logarithm.
            if score + 0.7 * (leading_zeros(~bits) + u64(1)) <= bar:
                continue
            score -= log(-log(_uniform(bits)))
        if score > bar:
            place = min(count, tokens.size - 1)
            while place and scores[place - 1] < score:
                tokens[place], scores[place] = tokens[place - 1], scores[place - 1]
                place -= 1
            tokens[place], scores[place] = token, score
            count = min(count + 1, tokens.size)
            bar = scores[-1] if count == tokens.size else -inf
    return count


def fold(state: int, values: Iterable[int]) -> int:
    """The rolling hash of a text is `fold(0, tokens)`."""
    return int(_fold(u64(state), np.fromiter(values, u64)))


def make_key(seed: int, choice: int, stream: Stream, history: int) -> int:
    return fold(0, (seed, choice, stream, history))


def uniform(key: int, token: int) -> float:
    """Strictly between 0 and 1."""
    return float(_uniform(u64(fold(key, (token,)))))


def gumbel(key: int, token: int) -> float:
    return -log(-log(uniform(key, token)))


def gumbels(key: int, tokens: np.ndarray) -> np.ndarray:
    """For a few tokens at once, with NumPy running the kernels' own source."""
    return -np.log(-np.log(_uniform.py_func(_child.py_func(u64(key), tokens.astype(u64)))))


def leaders(logits: np.ndarray, key: int | None, count: int) -> tuple[list[int], list[float]]:
    """The `count` tokens with the highest scores, and those scores. Ties go to the lowest id; -inf never leads.

    `logits` is float64. Without a key there is no noise.
    """
    tokens, scores = np.empty(count, np.int64), np.empty(count, np.float64)
    found = _race(logits, key is not None, u64(key or 0), tokens, scores)
    return tokens[:found].tolist(), scores[:found].tolist()
