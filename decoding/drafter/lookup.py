"""Draft sources that need no model: find the end of the text somewhere else, and guess what followed it there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from foredraft.decoding.drafter.ngrams import NGRAM_LENGTHS, FixedIndex, GrowingIndex
from foredraft.decoding.request import Request
from foredraft.decoding.sharing import Shared

LONGEST_MATCH = 32
CANDIDATES = 6  # How many occurrences of an n-gram are compared, on each side of the expected position.
BOUNDARY = 2**31 - 1  # Between two texts in one index. No token has this id.

_PREDICTION_BELIEFS = (0.4, 0.75, 0.94, 0.97, 0.98, 0.99)
_MEMORY_BELIEFS = (0.3, 0.6, 0.85, 0.92, 0.95, 0.97)
_INDEXES = Shared(FixedIndex)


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
    sources: list[Source] = []
    if request.prediction:
        # With the end of the prompt in front, the first token is found like any other.
        index = _INDEXES.get(request.cache_salt, (*request.prompt[-NGRAM_LENGTHS[0] :], *request.prediction))
        sources.append(Expectation(index, "prediction", _PREDICTION_BELIEFS))
    if request.memory:
        sources.append(Expectation(_INDEXES.get(request.cache_salt, request.memory), "memory", _MEMORY_BELIEFS))
    return [*sources, Repetition(request.prompt, request.cache_salt)]


class Repetition:
    """Looks in the prompt and the output so far. Among equal matches it takes the latest."""

    _BELIEFS = (0.15, 0.35, 0.6, 0.8, 0.9, 0.95)  # For a match of 1, 2, 4, 8, 16 and 32 tokens.

    def __init__(self, prompt: Sequence[int] = (), cache_salt: str = "") -> None:
        """The text must start with `prompt`, whose index is shared with other requests."""
        self._prompt = _INDEXES.get(cache_salt, tuple(prompt))
        self._rest = GrowingIndex(start=len(prompt))

    def hint(self, text: Sequence[int], path: Sequence[int]) -> Hint | None:
        self._rest.catch_up(text)
        match = _search(text, _suffix(text, path), self._latest_followers)
        if match is None:
            return None
        position, length = match
        bucket = _floor_log2(length)
        return Hint(text[position], ("repetition", bucket), self._BELIEFS[bucket])

    def _latest_followers(self, ngram: Sequence[int]) -> list[int]:
        followers = self._rest.latest_followers(ngram, CANDIDATES)
        return followers + self._prompt.followers(ngram, len(self._prompt.text), CANDIDATES - len(followers))


class Expectation:
    """Looks in a text that the output is expected to follow. After a difference it resumes near where it left off."""

    def __init__(self, index: FixedIndex, kind: str, beliefs: Sequence[float]) -> None:
        """`beliefs` are for a match of 1, 2, 4, 8, 16 and 32 tokens."""
        self._index, self._kind, self._beliefs = index, kind, beliefs
        self._corpus = index.text
        self._position = 0  # Where in the corpus the committed text last matched well.

    def hint(self, text: Sequence[int], path: Sequence[int]) -> Hint | None:
        def followers(ngram: Sequence[int]) -> list[int]:
            found = self._index.followers(ngram, self._position + len(path), CANDIDATES)
            return [position for position in found if self._corpus[position] != BOUNDARY]

        match = _search(self._corpus, _suffix(text, path), followers)
        if match is None:
            return None
        position, length = match
        if not path and length >= NGRAM_LENGTHS[0]:
            self._position = position
        bucket = _floor_log2(length)
        return Hint(self._corpus[position], (self._kind, bucket), self._beliefs[bucket])


def _search(
    corpus: Sequence[int], suffix: list[int], followers: Callable[[Sequence[int]], list[int]]
) -> tuple[int, int] | None:
    """The position in `corpus` that follows the longest match of the end of `suffix`, and the match's length.

    `followers` gives the positions to compare for an n-gram. Ties go to the first of them.
    """
    for length in NGRAM_LENGTHS:
        if positions := followers(suffix[-length:]):
            break
    else:
        return None
    if length == 1:  # No pair matches, so all are equal. In a long text this is the usual case.
        return positions[0], 1
    matches = [(position, _match_length(corpus, position, suffix)) for position in positions]
    return max(matches, key=lambda match: match[1])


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
