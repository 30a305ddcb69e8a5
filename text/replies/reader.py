"""Reading a reply into its parts while it is being written.

transformers' `ResponseParser` holds a call back until it is whole, and reads text in which a special token cannot be
told from its spelling. Nor could a grammar be made from its templates.
"""

from enum import Enum, auto

import regex

from foredraft.text.replies.calls import Callables, CallReader
from foredraft.text.replies.cursor import Cursor, Parser
from foredraft.text.replies.markup import SPACE, Markup
from foredraft.text.replies.parts import Content, Part, Thought
from foredraft.text.special_tokens import without_marks


class Thinking(Enum):
    """Where a reply begins, as to its thought."""

    IN_CONTENT = auto()  # A thought is not looked for, and stays in the content.
    MAY_OPEN = auto()
    OPEN = auto()  # The prompt has opened it.
    CLOSED = auto()  # None is expected, so a grammar allows none. One that comes is separated all the same.


class ReplyReader:
    """Is fed one reply's text, with `marks` for its special tokens. The parts do not depend on the cuts."""

    def __init__(self, markup: Markup, thinking: Thinking, callables: Callables | None) -> None:
        self.in_thought = thinking is Thinking.OPEN
        self.marks = markup.marks
        self._markup = markup
        self._separates = thinking is not Thinking.IN_CONTENT and markup.thought is not None
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._answer_has_begun = False
        self._calls = None
        if callables and markup.calls:
            self._calls = CallReader(self._cursor, markup, markup.calls, callables, self._add)
        # Release 0.1.0 left the whitespace before the first call in the content.
        self._keeps_space = thinking is Thinking.IN_CONTENT and not (callables and callables.streamed)
        self._parser = self._reply()

    def feed(self, text: str) -> list[Part]:
        """Return the parts that are certain now."""
        self._cursor.text += text
        next(self._parser, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[Part]:
        """Return the rest, once the reply has ended."""
        self._cursor.ended = True
        return self.feed("")

    def _reply(self) -> Parser[None]:
        opener = regex.compile(SPACE + self._thought_opener)
        if self.in_thought or (self._separates and (yield from self._cursor.match(opener))):
            yield from self._thought()
        if self._calls and not self._call_openers:
            while (no_call := (yield from self._calls.section())) is None:
                pass
            self._add_content(no_call)
        yield from self._answer()

    def _answer(self) -> Parser[None]:
        """Pass the content on, and attend to each marker in it."""
        cursor, markup = self._cursor, self._markup
        framing = markup.thought.framing if markup.thought and (self._separates or self._calls) else ()
        kinds = {"thought": self._thought_opener, "calls": markup.source(*self._call_openers)}
        kinds["framing"] = markup.source(*framing)
        markers = "|".join(f"(?P<{kind}>{source})" for kind, source in kinds.items())
        has_markers = self._call_openers or framing
        next_marker = regex.compile(f"(?P<space>{SPACE})(?:{markers})" if has_markers else "(?!)")

        while found := (yield from cursor.until(next_marker, self._add_content)):
            text = without_marks(found[0])
            if self._keeps_space:
                self._add_content(found["space"])
                text, self._keeps_space = text.lstrip(), False
            if found["thought"] and not self._answer_has_begun:
                yield from self._thought()
            elif found["thought"]:
                self._add_content(text)
            elif found["calls"] and self._calls and (no_call := (yield from self._calls.section())) is not None:
                self._add_content(text + no_call)

    def _thought(self) -> Parser[None]:
        assert self._markup.thought
        self.in_thought = True
        yield from self._cursor.skip_space()
        closer = regex.compile(SPACE + self._markup.source(self._markup.thought.closer))
        yield from self._cursor.until(closer, lambda text: self._parts.append(Thought(text)))
        self.in_thought = False
        yield from self._cursor.skip_space()

    @property
    def _thought_opener(self) -> str:
        thought = self._markup.thought
        return self._markup.source(thought.opener) if thought and self._separates else self._markup.source()

    @property
    def _call_openers(self) -> tuple[str, ...]:
        calls = self._markup.calls
        return (calls.opener,) if self._calls and calls and calls.opener else ()

    def _add_content(self, text: str) -> None:
        if text:
            self._add(Content(text))

    def _add(self, part: Part) -> None:
        self._answer_has_begun = True
        self._parts.append(part)
