"""Rewriting a value as JSON while it is being written, whether it is JSON, a Python literal or in Gemma's notation."""

import json

import regex

from foredraft.text.replies.cursor import Cursor, MalformedError, Parser, Sink

_MAX_DEPTH = 128
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_ESCAPE = regex.compile(r"[xuU](?P<code>(?<=x)\p{AHex}{2}|(?<=u)\p{AHex}{4}|(?<=U)000\p{AHex}{5})|(?P<letter>[^xuU])")
_COLON, _COMMA = regex.compile(":"), regex.compile(",")
_CLOSERS = {opener: regex.compile(regex.escape(closer)) for opener, closer in _BRACKETS.items()}
_STRING_ENDS = {quote: regex.compile(rf"{quote}|\\") for quote in "\"'"}


class Literals:
    """Reads the values of one reply."""

    def __init__(self, cursor: Cursor, raw_quote: str) -> None:
        """`raw_quote` is a regex for the quote around a string that has no escapes. It may match nothing."""
        self._cursor = cursor
        self._raw_quote = regex.compile(raw_quote)
        word = r"(?P<word>[\w.+$-]{1,4096})(?=[^\w.+$-])"
        self._start = regex.compile(rf"""(?P<raw>{raw_quote})|(?P<quote>["'])|(?P<bracket>[{{\[(])|{word}""")

    def value(self, sink: Sink, depth: int = 0) -> Parser[None]:
        """Give `sink` the next value. A word is passed on unchecked, so the result may be no JSON."""
        start = yield from self._cursor.expect(self._start)
        if start["word"]:
            sink(_PYTHON_WORDS.get(start["word"], start["word"]))
        elif not start["bracket"]:
            yield from self._string(start["quote"], sink)
        elif depth < _MAX_DEPTH:
            yield from self._container(start["bracket"], sink, depth + 1)
        else:
            raise MalformedError

    def key(self) -> Parser[str]:
        """Read an object's key, quoted or bare, and its colon."""
        start = yield from self._cursor.expect(self._start)
        if start["bracket"]:
            raise MalformedError
        pieces: list[str] = []
        if not start["word"]:
            yield from self._string(start["quote"], pieces.append)
        yield from self._cursor.expect(_COLON)
        return start["word"] or json.loads("".join(pieces))

    def has_next(self, bracket: str, is_first: bool) -> Parser[bool]:
        """Step over the comma before an item, or else over the end of what `bracket` has opened."""
        yield from self._cursor.skip_space()
        if (yield from self._cursor.match(_CLOSERS[bracket])):
            return False
        if not is_first:
            yield from self._cursor.expect(_COMMA)
        return True

    def _container(self, bracket: str, sink: Sink, depth: int) -> Parser[None]:
        is_object, is_first = bracket == "{", True
        sink("{" if is_object else "[")
        while (yield from self.has_next(bracket, is_first)):
            if not is_first:
                sink(", ")
            if is_object:
                sink(json.dumps((yield from self.key())) + ": ")
            yield from self.value(sink, depth)
            is_first = False
        sink("}" if is_object else "]")

    def _string(self, quote: str | None, sink: Sink) -> Parser[None]:
        """Read the rest of a string. With no `quote` it is a raw one."""
        ending = _STRING_ENDS[quote] if quote else self._raw_quote
        sink('"')
        while (end := (yield from self._cursor.until(ending, lambda text: sink(escaped(text))))) and end[0] == "\\":
            if not (escape := (yield from self._cursor.match(_ESCAPE))):
                raise MalformedError
            if escape["code"]:  # It may be half of a surrogate pair, so it stays an escape.
                sink(json.dumps(chr(int(escape["code"], 16)))[1:-1])
            else:
                sink(escaped(_ESCAPES.get(escape["letter"], "\\" + escape["letter"])))
        if not end:
            raise MalformedError
        sink('"')


def escaped(text: str) -> str:
    """`text` as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
