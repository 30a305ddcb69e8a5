"""Finding stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache

from foredraft.text.special_tokens import SpecialTokens, without_marks


class StopScanner:
    """Lets text through as soon as it cannot be the beginning of a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None  # The stop string that was last completed.
        self._stops = sorted(stops)
        self._held = ""  # Always a prefix of some stop string, which bounds the work for each piece.

    def feed(self, piece: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show and, if `piece` completes a stop string, the text from its start on."""
        text = self._held + piece
        if may_stop:
            starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
            if (start := min((start for start in starts if start >= 0), default=None)) is not None:
                self.found, self._held = self._stops[starts.index(start)], ""
                return text[:start], text[start:]
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class ReplyStops:
    """Finds stop strings in a reply. They may spell special tokens, though those add no text.

    A second scanner looks for the strings that do. It is fed the mark of each such token. The first gets none,
    since a mark would split a match.
    """

    def __init__(self, stops: Sequence[str], specials: SpecialTokens) -> None:
        self._marked_stops, self._marks = _with_marks(tuple(stops), specials)
        self._plain, self._marked = StopScanner(stops), StopScanner(self._marked_stops)
        self._passed = ["", ""]  # What each scanner has let through and the other has not. One of the two is empty.

    @property
    def found(self) -> str | None:
        """The stop string that has ended the reply, as its caller spelled it."""
        return self._marked_stops[self._marked.found] if self._marked.found else self._plain.found

    def feed(self, piece: str, token: int | None, *, may_stop: bool) -> tuple[str, bool]:
        """Take the `piece` of text that `token` adds. Return what can be shown now, and whether the reply stops."""
        plain, plain_stop = self._plain.feed(piece, may_stop=may_stop)
        if not self._marks:
            return plain, plain_stop is not None
        marked, marked_stop = self._marked.feed(piece + self._marks.get(token, ""), may_stop=may_stop)
        passed = [self._passed[0] + plain, self._passed[1] + without_marks(marked)]
        before_stops = [text for text, stop in zip(passed, (plain_stop, marked_stop), strict=True) if stop is not None]
        shown = min(before_stops or passed, key=len)
        self._passed = [text[len(shown) :] for text in passed]
        return shown, bool(before_stops)

    def flush(self) -> str:
        return self._passed[0] + self._plain.flush()


@lru_cache(8)  # The choices of a call ask one after another.
def _with_marks(stops: tuple[str, ...], specials: SpecialTokens) -> tuple[dict[str, str], dict[int | None, str]]:
    """The stop strings that spell special tokens, keyed by their form with marks; and those marks, by token."""
    marks: dict[int | None, str] = {}

    def mark(spelling: str) -> str:
        return marks.setdefault(specials.ids[spelling], specials.mark(spelling))

    return {marked: stop for stop in stops if (marked := specials.replace(stop, mark)) != stop}, marks
