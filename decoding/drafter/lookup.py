"""Draft sources that need no model: find the end of the text somewhere else, and guess what followed it there."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from foredraft.decoding.request import Request

NGRAM_LENGTHS = (4, 2, 1)  # What is indexed, longest first.
LONGEST_MATCH = 32
CANDIDATES = 6  # How many occurrences of an n-gram are compared, on each side of the expected position.


class Hint(NamedTuple):
    """A guess that took no model."""

    token: int
    kind: tuple[str, int]  # Hints of one kind are about equally reliable. The drafter learns how reliable,
    belief: float  # starting from this chance.


class Source(Protocol):
    """A draft source with no model. It sees one request's committed text, which grows between calls."""

    def hint(self, text: Sequence[int], path: Sequence[int]) -> Hint | None:
        """A guess at what follows `text` and then the tentative `path`."""


def sources_for(request: Request) -> list[Source]:
    """New sources of hints for one request."""
    # How far a hint is trusted depends on other requests, so it must not reach a text that depends on its proposals.
    if request.speculation.needs_proposals:
        return []
    return [Prediction(request), Repetition()] if request.prediction else [Repetition()]


class Repetition:
    """Looks in the prompt and the output so far. Among equal matches it takes the latest."""

    _BELIEFS = (0.15, 0.35, 0.6, 0.8, 0.9, 0.95)  # For a match of 1, 2, 4, 8, 16 and 32 tokens.

    def __init__(self) -> None:
        self._index = _NgramIndex()

    def hint(self, text: Sequence[int], path: Sequence[int]) -> Hint | None:
        match = self._index.search(text, _suffix(text, path), near=len(text))
        if match is None:
            return None
        position, length = match
        bucket = _floor_log2(length)
        return Hint(text[position], ("repetition", bucket), self._BELIEFS[bucket])


class Prediction:
    """Looks in what the caller expects the output to be. After an edit it resumes near where it left off."""

    _BELIEFS = (0.4, 0.75, 0.94, 0.97, 0.98, 0.99)  # For a match of 1, 2, 4, 8, 16 and 32 tokens.

    def __init__(self, request: Request) -> None:
        # With the end of the prompt in front, the first token is found like any other.
        self._corpus = [*request.prompt[-NGRAM_LENGTHS[0] :], *request.prediction]
        self._index = _NgramIndex()
        self._position = 0  # Where in the corpus the committed text last matched well.

    def hint(self, text: Sequence[int], path: Sequence[int]) -> Hint | None:
        match = self._index.search(self._corpus, _suffix(text, path), near=self._position + len(path))
        if match is None:
            return None
        position, length = match
        if not path and length >= NGRAM_LENGTHS[0]:
            self._position = position
        bucket = _floor_log2(length)
        return Hint(self._corpus[position], ("prediction", bucket), self._BELIEFS[bucket])


class _NgramIndex:
    """Finds a suffix in one corpus, which may grow between searches, in a time that does not grow with it."""

    def __init__(self) -> None:
        self._followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # The positions after an n-gram.
        self._indexed = 1  # The first position that is not in there yet. Position 0 follows nothing.

    def search(self, corpus: Sequence[int], suffix: list[int], near: int) -> tuple[int, int] | None:
        """The position in `corpus` that follows the longest match of the end of `suffix`, and the match's length.

        Ties go to the closest position from `near` on, and then to the closest before it.
        """
        self._index_new_tokens(corpus)
        for length in NGRAM_LENGTHS:
            if positions := self._followers.get(tuple(suffix[-length:])):
                break
        else:
            return None
        middle = bisect_left(positions, near)
        if length == 1:  # No pair matches, so all are equal. In a long text this is the usual case.
            return positions[min(middle, len(positions) - 1)], 1
        ahead = positions[middle : middle + CANDIDATES]
        behind = positions[max(middle - CANDIDATES, 0) : middle]
        matches = [(position, _match_length(corpus, position, suffix)) for position in ahead + behind[::-1]]
        return max(matches, key=lambda match: match[1])

    def _index_new_tokens(self, corpus: Sequence[int]) -> None:
        for position in range(self._indexed, len(corpus)):
            for length in NGRAM_LENGTHS:
                if length <= position:
                    self._followers[tuple(corpus[position - length : position])].append(position)
        self._indexed = max(len(corpus), 1)


def _match_length(corpus: Sequence[int], position: int, suffix: list[int]) -> int:
    """How many tokens before `position` equal the end of `suffix`. The first is known to."""
    length, longest = 1, min(position, len(suffix))
    while length < longest and corpus[position - length - 1] == suffix[-length - 1]:
        length += 1
    return length


def _suffix(text: Sequence[int], path: Sequence[int]) -> list[int]:
    return [*text[-LONGEST_MATCH:], *path][-LONGEST_MATCH:]


def _floor_log2(length: int) -> int:
    return length.bit_length() - 1
