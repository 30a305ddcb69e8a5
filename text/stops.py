"""Finding stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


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
