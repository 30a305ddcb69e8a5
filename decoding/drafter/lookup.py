"""Draft sources that cost nothing: find the end of the text somewhere else, and guess what followed it there."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from foredraft.decoding.request import Request

KEY_LENGTHS = (4, 2, 1)
LONGEST_MATCH = 32
CANDIDATES = 6


class Hint(NamedTuple):
    token: int
    # Hints of one kind are about equally reliable. The planner learns how reliable, starting from `belief`.
    kind: tuple[str, int]
    belief: float


class Source(Protocol):
    """A draft source with no model. It sees one request's committed text, which grows between calls."""

    def hint(self, text: Sequence[int], path: Sequence[int]) -> Hint | None:
        """A guess at what follows `text` and then the tentative `path`."""


def sources_for(request: Request) -> list[Source]:
    # How far a hint is trusted depends on other requests, so it must not reach a text that depends on its proposals.
    if request.speculation.needs_proposals:
        return []
    return [Prediction(request), Repetition()] if request.prediction else [Repetition()]


class _Index:
    def __init__(self) -> None:
        self._places: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # What follows each short run.
        self._indexed = 1

    def search(self, source: Sequence[int], ending: list[int], near: int) -> tuple[int, int] | None:
        """The place in `source` that the most of `ending` leads up to, and how much. Ties go to the closest ahead."""
        for place in range(self._indexed, len(source)):
            for length in KEY_LENGTHS:
                if length <= place:
                    self._places[tuple(source[place - length : place])].append(place)
        self._indexed = max(len(source), 1)

        for length in KEY_LENGTHS:
            if places := self._places.get(tuple(ending[-length:])):
                break
        else:
            return None
        middle = bisect_left(places, near)
        if length == 1:  # No pair matches, so all are equal. In a long text this is the usual case.
            return places[min(middle, len(places) - 1)], 1
        candidates = places[middle : middle + CANDIDATES] + places[max(middle - CANDIDATES, 0) : middle][::-1]
        return max(((place, _match(source, place, ending)) for place in candidates), key=lambda found: found[1])


def _match(source: Sequence[int], place: int, ending: list[int]) -> int:
    length, most = 1, min(place, len(ending))
    while length < most and source[place - length - 1] == ending[-length - 1]:
        length += 1
    return length


def _ending(text: Sequence[int], path: Sequence[int]) -> list[int]:
    return [*text[-LONGEST_MATCH:], *path][-LONGEST_MATCH:]


class Repetition:
    """Looks in the prompt and the output so far."""

    _BELIEFS = (0.15, 0.35, 0.6, 0.8, 0.9, 0.95)  # For a match of 1, 2, 4, 8, 16 and 32 tokens.

    def __init__(self) -> None:
        self._index = _Index()

    def hint(self, text: Sequence[int], path: Sequence[int]) -> Hint | None:
        if not (found := self._index.search(text, _ending(text, path), near=len(text))):
            return None
        grade = found[1].bit_length() - 1
        return Hint(text[found[0]], ("repetition", grade), self._BELIEFS[grade])


class Prediction:
    """Looks in what the caller expects the output to be. After an edit it resumes near where it left off."""

    _BELIEFS = (0.4, 0.75, 0.94, 0.97, 0.98, 0.99)

    def __init__(self, request: Request) -> None:
        # With the end of the prompt in front, the first token is found like any other.
        self._source = [*request.prompt[-KEY_LENGTHS[0] :], *request.prediction]
        self._index = _Index()
        self._place = 0  # Where the committed text last matched well.

    def hint(self, text: Sequence[int], path: Sequence[int]) -> Hint | None:
        if not (found := self._index.search(self._source, _ending(text, path), self._place + len(path))):
            return None
        place, length = found
        if not path and length >= KEY_LENGTHS[0]:
            self._place = place
        grade = length.bit_length() - 1
        return Hint(self._source[place], ("prediction", grade), self._BELIEFS[grade])
