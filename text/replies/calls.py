"""Reading a section of tool calls."""

import json
import secrets
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import regex

from foredraft.text.replies.cursor import Cursor, MalformedError, Parser, T, ignore
from foredraft.text.replies.formats import CallFormat, CallObject, ListedArguments, TaggedArguments
from foredraft.text.replies.literals import Literals, escaped
from foredraft.text.replies.markup import Markup
from foredraft.text.replies.parameters import Parameter, Schema
from foredraft.text.replies.parts import Arguments, CallEnd, CallStart, Part
from foredraft.text.special_tokens import without_marks

_LIST_START, _OBJECT_START, _COMMA, _NEWLINE = map(regex.compile, (r"\[", r"\{", ",", "\n"))
_BEFORE_OBJECT = regex.compile(r"(?=\{)")
_BEFORE_STRING = regex.compile(r'(?=")')
_AFTER_SEPARATORS = regex.compile(r"(?=[^\s;])")
# Characters in one reply. What was taken for a call and is none is read again, since a real one may begin inside it.
_MAX_READ_AGAIN = 16 * 1024


@dataclass(frozen=True)
class Callables:
    """The calls that a reply may make, and how they are passed on."""

    parameters: Mapping[str, Schema]  # By the tool's name. A call of any other is no call.
    only_one: bool = False  # Those after the first are dropped.
    streamed: bool = False  # Each is passed on as it comes. Else a section is, once all of it has proved sound.


@dataclass
class _Call:
    index: int
    name: str
    arguments: list[str] = field(default_factory=list)


class CallReader:
    """Reads the calls of one reply."""

    def __init__(
        self, cursor: Cursor, markup: Markup, format: CallFormat, callables: Callables, emit: Callable[[Part], None]
    ) -> None:
        self._cursor, self._markup, self._format, self._callables, self._emit = cursor, markup, format, callables, emit
        arguments = format.arguments
        raw_quote = arguments.raw_quote if isinstance(arguments, ListedArguments) else None
        self._literals = Literals(cursor, markup.source(raw_quote) if raw_quote else markup.source())
        self._count = 0  # Of the calls that have begun, dropped ones included.
        self._open: _Call | None = None
        self._held: list[Part] = []
        self._read_again = 0

    def section(self) -> Parser[str | None]:
        """Read what follows an opener, and return None if that gave a call.

        Else the cursor goes back and the result is empty. Past a limit it stays, and the result is the text passed.
        """
        start, calls_before = self._cursor.position, self._count
        try:
            yield from self._calls()
        except MalformedError:
            if self._callables.streamed and self._open:
                self._pass_on(CallEnd(self._open.index, complete=False))
            elif not self._callables.streamed:
                self._count, self._held = calls_before, []
            self._open = None
        if self._count == calls_before:
            return self._back_to(start)
        for part in self._held:
            self._emit(part)
        self._held = []
        yield from self._cursor.until(_AFTER_SEPARATORS, ignore)
        return None

    def _back_to(self, start: int) -> str:
        """Go back to `start`, or past a limit stay and return the text since.

        Without the limit, calls that open within one another would take quadratic time, on the event loop.
        """
        cursor = self._cursor
        if self._read_again + cursor.position - start > _MAX_READ_AGAIN:
            return without_marks(cursor.text[start : cursor.position])
        self._read_again += cursor.position - start
        cursor.position = start
        return ""

    def _calls(self) -> Parser[None]:
        cursor, closer = self._cursor, self._format.closer
        yield from cursor.skip_space()
        if (yield from cursor.match(_LIST_START)):  # Models also write a list where their template has none.
            is_first = True
            while (yield from self._literals.has_next("[", is_first)):
                yield from self._call()
                is_first = False
            yield from self._ending(closer)
            return
        yield from self._call()
        while closer:
            yield from cursor.skip_space()
            if cursor.exhausted or (yield from cursor.match(self._markup.pattern(closer))):
                return
            yield from self._call()

    def _call(self) -> Parser[None]:
        format, arguments = self._format, self._format.arguments
        if isinstance(arguments, CallObject):
            yield from self._call_object(arguments)
            self._end()
            return
        name = (yield from self._cursor.expect(self._markup.pattern(*format.heads)))["name"]
        self._begin(name)
        if isinstance(arguments, TaggedArguments | ListedArguments):
            yield from self._keyed_arguments(arguments, self._callables.parameters[name])
        else:
            yield from self._json_arguments()
            yield from self._ending(format.tail)
        self._end()

    def _call_object(self, keys: CallObject) -> Parser[None]:
        """Read `{"name": ..., "arguments": ...}`. Arguments that come before the name have to wait for it."""
        early: list[str] = []
        yield from self._cursor.expect(_OBJECT_START)
        is_first = True
        while (yield from self._literals.has_next("{", is_first)):
            is_first, key = False, (yield from self._literals.key())
            if key == "arguments" and not self._callables.streamed:  # They win over any "parameters" before them.
                early.clear()
                if self._open:
                    self._open.arguments.clear()
            if key == keys.name_key and not self._open:
                name: list[str] = []
                yield from self._literals.value(name.append)
                self._begin(_parsed("".join(name), str))
            elif key not in ("arguments", "parameters") or early or (self._open and self._open.arguments):
                yield from self._literals.value(ignore)
            elif (unquoted := (yield from self._quoted_arguments())) is not None:
                early.append(unquoted)
            elif self._open:
                yield from self._json_arguments()
            else:
                yield from self._literals.value(early.append)
        if not self._open:
            raise MalformedError
        if not self._open.arguments:
            self._add("".join(early) or "{}")

    def _quoted_arguments(self) -> Parser[str | None]:
        """Read arguments that are JSON within a string, as Granite 4 writes for some tools. Else return None."""
        yield from self._cursor.skip_space()
        if not (yield from self._cursor.match(_BEFORE_STRING)):
            return None
        quoted: list[str] = []
        yield from self._literals.value(quoted.append)
        return json.dumps(_parsed(_parsed("".join(quoted), str), dict))

    def _json_arguments(self) -> Parser[None]:
        yield from self._cursor.expect(_BEFORE_OBJECT)
        yield from self._literals.value(self._add)

    def _keyed_arguments(self, format: TaggedArguments | ListedArguments, parameters: Schema) -> Parser[None]:
        cursor, separator = self._cursor, ""
        self._add("{")
        while True:
            yield from cursor.skip_space()
            if (yield from cursor.match(self._markup.pattern(self._format.tail))):
                self._add("}")
                return
            if isinstance(format, ListedArguments):
                if separator:
                    yield from cursor.expect(_COMMA)
                key = (yield from cursor.expect(self._markup.pattern(format.opener)))["key"]
                self._add(f'{separator}"{escaped(key.strip())}": ')
                yield from self._literals.value(self._add)
            else:
                yield from self._tagged_argument(format, parameters, separator)
            separator = ", "

    def _tagged_argument(self, format: TaggedArguments, parameters: Schema, separator: str) -> Parser[None]:
        cursor, pattern = self._cursor, self._markup.pattern
        string_opener = (yield from cursor.match(pattern(format.string_opener))) if format.string_opener else None
        key = (string_opener or (yield from cursor.expect(pattern(format.opener))))["key"].strip()
        self._add(f'{separator}"{escaped(key)}": ')
        if format.padding:
            yield from cursor.match(_NEWLINE)
        closer = regex.compile(("\n?" if format.padding else "") + self._markup.source(format.closer))

        parameter = Parameter(parameters, key)
        is_surely_text = string_opener or (parameter.is_free_text and not parameter.is_nullable)
        pieces: list[str] = []
        if is_surely_text:
            self._add('"')
        if not (yield from cursor.until(closer, self._add_escaped if is_surely_text else pieces.append)):
            raise MalformedError
        self._add('"' if is_surely_text else json.dumps(parameter.value_of("".join(pieces))))

    def _ending(self, marker: str) -> Parser[None]:
        """Step over a marker that follows something whole. The reply may end instead."""
        if marker:
            yield from self._cursor.skip_space()
            if not self._cursor.exhausted:
                yield from self._cursor.expect(self._markup.pattern(marker))

    def _begin(self, name: str) -> None:
        if name not in self._callables.parameters:
            raise MalformedError
        self._open = _Call(self._count, name)
        self._count += 1
        self._pass_on(CallStart(self._open.index, _new_id(), name))

    def _add(self, text: str) -> None:
        assert self._open
        self._open.arguments.append(text)
        if self._callables.streamed:
            self._pass_on(Arguments(self._open.index, text))

    def _add_escaped(self, text: str) -> None:
        self._add(escaped(text))

    def _end(self) -> None:
        assert self._open
        arguments = _parsed("".join(self._open.arguments), dict)
        if not self._callables.streamed:
            self._pass_on(Arguments(self._open.index, json.dumps(arguments)))
        self._pass_on(CallEnd(self._open.index, complete=True))
        self._open = None

    def _pass_on(self, part: CallStart | Arguments | CallEnd) -> None:
        if not (self._callables.only_one and part.index):
            (self._emit if self._callables.streamed else self._held.append)(part)


def _parsed(text: str, kind: type[T]) -> T:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        raise MalformedError from None
    if not isinstance(value, kind):
        raise MalformedError
    return value


def _new_id() -> str:
    """A call's id: nine letters and digits, because Mistral's templates take back no other."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
