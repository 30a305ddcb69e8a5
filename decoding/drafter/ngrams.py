"""Finding where a few tokens occur in a text, in a time that hardly grows with the text.

A *follower* of an n-gram is a position in the text that comes straight after it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

NGRAM_LENGTHS = (4, 2, 1)  # What is indexed, longest first.

_POSITION_BITS = 26  # No text is that long.
_HASH_MASK = (1 << (64 - _POSITION_BITS)) - 1
_MULTIPLIER = 0x1779B97F4B


class FixedIndex:
    """The n-grams of a text that never changes, such as a prompt. It takes 24 bytes a token.

    It goes by hashes, so very rarely a follower is another n-gram's. That only makes for a wrong guess.
    """

    def __init__(self, text: Sequence[int]) -> None:
        self.text = text
        tokens, positions = np.array(text, np.uint64), np.arange(len(text), dtype=np.uint64)
        entries = []
        for length in NGRAM_LENGTHS:
            followers = positions[length:]
            ngrams = [tokens[offset : offset + len(followers)] for offset in range(length)]
            entries.append(_hash(ngrams) << _POSITION_BITS | followers)
        self._entries = np.sort(np.concatenate(entries)).data  # By hash, and then by follower.

    def followers(self, ngram: Sequence[int], near: int, count: int) -> list[int]:
        """Up to `count` followers from `near` on, and then up to `count` before it. In each part the closest leads."""
        first, entries = _hash(ngram) << _POSITION_BITS, self._entries
        middle = bisect_left(entries, first + near)
        closest = [*entries[middle : middle + count], *reversed(entries[max(middle - count, 0) : middle])]
        return [entry - first for entry in closest if first <= entry < first + len(self.text)]


class GrowingIndex:
    """The n-grams of a text that grows, whose followers are at `start` or later."""

    def __init__(self, start: int) -> None:
        self._followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = start  # The first position that is not in there yet.

    def catch_up(self, text: Sequence[int]) -> None:
        """Take in the tokens that were added since the last call."""
        for position in range(self._indexed, len(text)):
            for length in NGRAM_LENGTHS:
                if length <= position:
                    self._followers[tuple(text[position - length : position])].append(position)
        self._indexed = len(text)

    def latest_followers(self, ngram: Sequence[int], count: int) -> list[int]:
        """Up to `count` followers, the latest first."""
        return self._followers.get(tuple(ngram), [])[: -count - 1 : -1]


def _hash(ngram: Sequence[Any]) -> Any:
    """The hash of one n-gram; or of many at once, if each of its tokens is a uint64 array."""
    value = len(ngram)
    for token in ngram:
        value = (value * _MULTIPLIER + token) & _HASH_MASK
    return value
