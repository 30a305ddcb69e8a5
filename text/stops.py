"""Finding stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

from foredraft.text.special_tokens import SpecialTokens


class StopScanner:
    """Lets text through as soon as it cannot be the beginning of a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""  # Always a prefix of some stop string, which bounds the work for each piece.

    def feed(self, piece: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show and, if `piece` completes a stop string, the text from its start on."""
        text = self._held + piece
        if may_stop:
            starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
            if (start := min((start for start in starts if start >= 0), default=None)) is not None:
                self._held = ""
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
    """A `StopScanner` for a reply, whose stop strings may spell special tokens, though those add no text.

    The scanner is fed a *mark* for each such token: lone surrogates, which no text or stop string holds.
    """

    def __init__(self, stops: Iterable[str], specials: SpecialTokens) -> None:
        marked_stops, self._marks = _with_marks(tuple(stops), specials)
        self._scanner = StopScanner(marked_stops)

    def feed(self, piece: str, token: int | None, *, may_stop: bool) -> tuple[str, bool]:
        """Take the `piece` of text that `token` adds. Return what can be shown now, and whether the reply stops."""
        shown, stop = self._scanner.feed(piece + self._marks.get(token, ""), may_stop=may_stop)
        return self._without_marks(shown), stop is not None

    def flush(self) -> str:
        return self._without_marks(self._scanner.flush())

    def _without_marks(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._marks else text


@lru_cache(8)  # The choices of a call ask one after another.
def _with_marks(stops: tuple[str, ...], specials: SpecialTokens) -> tuple[frozenset[str], dict[int | None, str]]:
    """The stop strings, both as they are and with a mark for each special token; and those marks, by token."""
    marks: dict[int | None, str] = {}

    def mark(spelling: str) -> str:
        token = specials.ids[spelling]
        high, low = divmod(token, 1024)
        return marks.setdefault(token, chr(0xD800 + high) + chr(0xDC00 + low))

    return frozenset([*stops, *(specials.replace(stop, mark) for stop in stops)]), marks
