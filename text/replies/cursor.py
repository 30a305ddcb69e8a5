"""Parsing text that is still arriving.

A parser is a generator which yields whenever it needs more text. So it reads like one that has all of it, and what it
finds cannot depend on where the text was cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

from foredraft.text.replies.markup import Pattern
from foredraft.text.special_tokens import without_marks

T = TypeVar("T")
Parser = Generator[None, None, T]
Sink = Callable[[str], object]

_NOT_SPACE = regex.compile(r"(?=\S)")


class MalformedError(Exception):
    """The text is not what the format has at this place."""


class Cursor:
    """A position in the text so far. No pattern may match in a way that more text could make longer."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False  # No more text will come.

    @property
    def exhausted(self) -> bool:
        return self.ended and self.position == len(self.text)

    def match(self, pattern: Pattern) -> Parser[regex.Match[str] | None]:
        """Step over `pattern` if it comes next."""
        while (found := pattern.match(self.text, self.position, partial=not self.ended)) and found.partial:
            yield
        if found:
            self.position = found.end()
        return found

    def expect(self, pattern: Pattern) -> Parser[regex.Match[str]]:
        """Step over whitespace and then `pattern`, or raise `MalformedError`."""
        yield from self.skip_space()
        if not (found := (yield from self.match(pattern))):
            raise MalformedError
        return found

    def until(self, pattern: Pattern, sink: Sink) -> Parser[regex.Match[str] | None]:
        """Give `sink` the text before `pattern` as it comes, and step over that. Return None if the text ends first."""
        while True:
            found = pattern.search(self.text, self.position, partial=not self.ended)
            end = found.start() if found else len(self.text)
            if passed := without_marks(self.text[self.position : end]):
                sink(passed)
            self.position = end
            if found and not found.partial:
                self.position = found.end()
                return found
            if self.ended:
                return None
            yield

    def skip_space(self) -> Parser[None]:
        yield from self.until(_NOT_SPACE, ignore)


def ignore(text: str) -> None:
    """The sink for text that nobody needs."""
