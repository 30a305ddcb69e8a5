"""Giving a reader the text that a choice shows, with the marks of special tokens in their places."""

from collections import deque

from foredraft.text.replies.parts import Part, joined
from foredraft.text.replies.reader import ReplyReader


class Parting:
    """Turns one choice's text into parts: its thought, its content and its calls.

    Text that may begin a stop string is shown late or never, so a mark waits until all before it has been shown.
    """

    def __init__(self, reader: ReplyReader) -> None:
        self.reasoning_tokens = 0
        self._reader = reader
        self._written = self._shown = 0  # Characters.
        self._waiting: deque[tuple[int, str]] = deque()  # Each mark, after how many characters it stands.
        self._parts: list[Part] = []

    def add_token(self, token: int, written: str, shown: str) -> None:
        """Note that `token` has added the text `written`, and that `shown` has then got past the stop strings."""
        self._written += len(written)
        if mark := self._reader.marks.get(token):
            self._waiting.append((self._written, mark))
        was_in_thought = self._reader.in_thought
        self.show(shown)
        self.reasoning_tokens += was_in_thought or self._reader.in_thought

    def show(self, text: str) -> None:
        start, position, marked = self._shown, 0, ""
        self._shown += len(text)
        while self._waiting and self._waiting[0][0] <= self._shown:
            place, mark = self._waiting.popleft()
            marked += text[position : place - start] + mark
            position = place - start
        self._parts += self._reader.feed(marked + text[position:])

    def take(self, is_last: bool) -> tuple[Part, ...]:
        """The parts since the last call."""
        parts, self._parts = self._parts, []
        return joined(parts + self._reader.finish() if is_last else parts)
