"""A Lark grammar for a reply that may think and call tools, in llguidance's dialect.

llguidance matches an added token only by its id, never as text. Its lexer does not go back, so free text ends either
at such a token or, as a lazy lexeme, with the first occurrence of a marker.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.grammars.schemas import enforceable
from foredraft.text.replies.formats import CallFormat, CallObject, JsonArguments, ListedArguments, TaggedArguments
from foredraft.text.replies.markup import PLACEHOLDER_OR_SPACE, Markup
from foredraft.text.replies.parameters import Parameter, Schema
from foredraft.text.replies.reader import Thinking
from foredraft.text.special_tokens import SpecialTokens

# Room for `json.dumps` with or without an indent, but none for a model to pad until it runs out of tokens.
JSON_WHITESPACE = r" |\n[ \t]{0,32}"

_TERMINALS = r"""TEXT: /(?s:.+)/
SPACE: /[ \n]{1,8}/
WORD: /[A-Za-z0-9_]{1,64}/
ESCAPE: /\\([\\'"nrt]|u[0-9a-fA-F]{4})/
PYTHON_STRING: "'" (/[^'\\]/ | ESCAPE)* "'" | "\"" (/[^"\\]/ | ESCAPE)* "\""
"""
_MAX_FRAMING = 6  # Markers in a row. Harmony has five before a call.
_MAX_SCHEMAS_CHARS = 4 * 1024 * 1024  # Of all that are written. Each argument repeats its tool's definitions.
_DEFINITIONS = ("$defs", "definitions")
# What a schema may say of all the arguments together, where they are not written as one JSON object.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description", "$schema"}


@dataclass(frozen=True)
class Calls:
    """The calls that a grammar allows."""

    parameters: Mapping[str, Schema]  # By the tool's name.
    strict: Collection[str]  # The tools whose arguments are held to their schemas. The others' need only be readable.
    required: bool = False
    only_one: bool = False


class ReplyGrammar:
    """Writes one grammar. Each method returns an expression, and adds the rules that it needs."""

    def __init__(
        self, markup: Markup, added: SpecialTokens, special: Collection[str], eos_ids: Collection[int]
    ) -> None:
        """`added` has all of the tokenizer's added tokens, and `special` those of them that add no text."""
        self._markup, self._added, self._special, self._eos_ids = markup, added, special, eos_ids
        self._rules: dict[str, str] = {}  # Each one's name, by its body.
        self._schemas_chars = 0

    def write(self, thinking: Thinking, calls: Calls | None, answer: Schema | str | None) -> str:
        """The grammar's text. `answer` is a JSON Schema or a regex for a reply that makes no call."""
        start = f"{self._thought(thinking)} {self._after_thought(calls, answer)}"
        rules = (f"{name}: {body}" for body, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules, _TERMINALS])

    def _thought(self, thinking: Thinking) -> str:
        format = self._markup.thought
        if format is None or thinking in (Thinking.IN_CONTENT, Thinking.CLOSED):
            return ""
        rest = f"{self._text_until(format.closer)} SPACE?"
        return rest if thinking is Thinking.OPEN else f"(SPACE? {self._marker(format.opener.strip())} {rest})?"

    def _after_thought(self, calls: Calls | None, answer: Schema | str | None) -> str:
        format = self._markup.calls
        if calls is None or format is None:
            assert answer is not None
            return f"{self._framing()} {self._answer(answer)}"
        if answer is None and not calls.required:
            return self._free_text_or_calls(format, calls)
        opening = f"{self._marker(format.opener.lstrip())} {self._sections(format, calls)}"
        alternatives = [f"SPACE? {opening}" if format.opener else opening]
        if answer is not None and not calls.required:
            alternatives.append(self._answer(answer))
        return f"{self._framing()} ({' | '.join(alternatives)})"

    def _free_text_or_calls(self, format: CallFormat, calls: Calls) -> str:
        sections = self._sections(format, calls)
        if not format.opener:  # What begins like JSON is a call.
            other = self._tokens_except(None)
            text = rf"/\s*[^\s{{\[](?s:.*)/ ({other} TEXT?)*"
            return f"{other}? (SPACE? {sections} | {text})?"
        return f"({self._text_until(format.opener)} SPACE? {sections} | {self._free_text(format.opener)})"

    def _sections(self, format: CallFormat, calls: Calls) -> str:
        """One section or several, from after the first opener."""
        call = self._rule(self._call(format, calls))
        if format.listed:
            more = "" if calls.only_one else f'("," SPACE? {call})*'
            body = f'"[" SPACE? {call} {more} SPACE? "]"'
        else:
            more = f"(SPACE? {call})*" if format.repeats and not calls.only_one else ""
            body = f"{call} {more}"
        section = self._rule(f"{body} {self._marker(format.closer)}")
        if calls.only_one or format.listed or format.repeats or not format.opener:
            return f"{section} {self._framing()}"
        opener = self._marker(format.opener.lstrip())
        return f"{section} {self._framing()} (SPACE? {opener} {section} {self._framing()})* SPACE?"

    def _call(self, format: CallFormat, calls: Calls) -> str:
        held = {name: each if name in calls.strict else _loosened(each) for name, each in calls.parameters.items()}
        arguments = format.arguments
        if isinstance(arguments, CallObject):
            any_objects = {name: held[name] if name in calls.strict else {} for name in held}
            return self._json(call_schema(any_objects, arguments))
        alternatives = []
        for name, parameters in held.items():
            heads = " | ".join(self._marker(head, name=name) for head in format.heads)
            if isinstance(arguments, JsonArguments):
                body = self._json({"type": "object", **(parameters if name in calls.strict else {})})
            else:
                body = self._keyed_arguments(format, arguments, name, parameters)
            alternatives.append(f"({heads}) {body} {self._marker(format.tail)}")
        return " | ".join(alternatives)

    def _keyed_arguments(
        self, format: CallFormat, arguments: TaggedArguments | ListedArguments, name: str, parameters: Schema
    ) -> str:
        """The arguments in the order of their schema, each of them there if it is required."""
        properties, required = parameters.get("properties", {}), parameters.get("required", [])
        if stray := sorted(parameters.keys() - _PLAIN_OBJECT - set(_DEFINITIONS)):
            raise InvalidRequestError(
                f"tool {name!r}: {stray[0]!r} cannot be enforced on calls in {format.name}'s format"
            )
        if not (isinstance(properties, Mapping) and isinstance(required, list)):
            raise InvalidRequestError(f"tool {name!r}: properties must be an object, and required a list")
        required = dict.fromkeys(map(str, required))
        keys = list(dict.fromkeys([*properties, *required]))
        if isinstance(arguments, ListedArguments) and arguments.sorted:
            keys.sort()
        separator = '"," " "?' if isinstance(arguments, ListedArguments) else ""
        # What may follow once an argument has been written, and what may come while none has.
        rest = first = '""'
        for key in reversed(keys):
            argument = self._rule(self._argument(arguments, key, parameters))
            if key in required:
                first, rest = self._rule(f"{argument} {rest}"), self._rule(f"{separator} {argument} {rest}")
            else:
                first, rest = (
                    self._rule(f"{argument} {rest} | {first}"),
                    self._rule(f"({separator} {argument})? {rest}"),
                )
        return first

    def _argument(self, format: TaggedArguments | ListedArguments, key: str, parameters: Schema) -> str:
        parameter = Parameter(parameters, key)
        schema = parameters.get("properties", {}).get(key, {})
        definitions = {name: parameters[name] for name in _DEFINITIONS if name in parameters}
        as_json = "" if parameter.is_free_text else self._json({**definitions, "allOf": [schema]})
        choices = " | ".join(map(_literal, parameter.choices or ()))

        if isinstance(format, ListedArguments):
            opener = self._marker(format.opener, key=key)
            if not (parameter.is_free_text or (choices and format.raw_quote)):
                return f"{opener} {as_json}"
            if format.raw_quote:
                quote = self._marker(format.raw_quote)
                string = f"{quote} ({choices}) {quote}" if choices else f"{quote} {self._text_until(format.raw_quote)}"
            else:
                string = "PYTHON_STRING"
            return f'{opener} ({string} | "null")' if parameter.is_nullable else f"{opener} {string}"

        is_raw = parameter.is_free_text or bool(choices)
        opener = self._marker(((is_raw and format.string_opener) or format.opener).rstrip(), key=key)
        closer = self._marker(format.closer.lstrip())
        padding = _literal(format.padding) if format.padding else ""
        if not parameter.is_free_text:
            return f"{opener} {padding} ({choices or as_json}) {padding} {closer}"
        text = f"{opener} {self._text_until(format.closer)} SPACE?"
        if parameter.is_nullable and format.string_opener:
            return f'{text} | {self._marker(format.opener, key=key)} "null" {closer}'
        return text

    def _answer(self, answer: Schema | str) -> str:
        if not isinstance(answer, str):
            return self._json(answer)
        # A slash would end the regex, and a newline the rule.
        escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n"}
        pattern = re.sub(r"\\.|[/\n\r]", lambda match: escapes.get(match[0], match[0]), answer, flags=re.DOTALL)
        return f"/(?:{pattern})/"

    def _json(self, schema: Schema) -> str:
        self._schemas_chars += len(json.dumps(schema))
        if self._schemas_chars > _MAX_SCHEMAS_CHARS:
            raise InvalidRequestError(f"the schemas come to more than {_MAX_SCHEMAS_CHARS} characters of grammar")
        options = {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}
        return self._rule(f"%json {json.dumps({**enforceable(schema), **options})}")

    def _framing(self) -> str:
        framing = self._markup.thought.framing if self._markup.thought else ()
        return self._rule(f"({' | '.join(map(self._marker, framing))}){{0,{_MAX_FRAMING}}}") if framing else ""

    def _text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        marker = marker.strip()
        spellings = [match[0] for match in self._added.find(marker)]
        endings = []
        if spellings:
            before, token, after = marker.partition(spellings[0])
            text_before = f"/(?s:.*){_regex(before)}/" if before else "TEXT?"
            endings.append(f"{text_before} {self._marker(token + after)}")
        if not any(spelling in self._special for spelling in spellings):  # The reader knows it in plain pieces too.
            endings.append(self._rule(f"/(?s:.*){_regex(marker)}/", "[lazy]"))
        return f"{self._before_last_token(marker)} ({' | '.join(endings)})"

    def _free_text(self, marker: str) -> str:
        """Any text that lacks the marker."""
        return f"{self._before_last_token(marker)} TEXT?"

    def _before_last_token(self, marker: str) -> str:
        """Free text up to its last added token. The marker's first token may come only within framing."""
        trigger = next((match[0] for match in self._added.find(marker)), None)
        framing = self._markup.thought.markers() if self._markup.thought and trigger else ()
        shared = [self._marker(each) for each in framing if str(trigger) in each and each.strip() != marker.strip()]
        return self._rule(f"(TEXT? ({' | '.join([self._tokens_except(trigger), *shared])}))*")

    def _tokens_except(self, spelling: str | None) -> str:
        ids = sorted(
            token for each, token in self._added.ids.items() if each != spelling and token not in self._eos_ids
        )
        return self._rule(f"<[{','.join(map(str, ids))}]>") if ids else '""'

    def _marker(self, marker: str, name: str | None = None, key: str | None = None) -> str:
        """The marker as the template writes it, but that a newline may be left out."""
        values, pieces, text = {"$name": name, "$key": key}, [], ""
        for piece in PLACEHOLDER_OR_SPACE.split(self._added.replace(marker, self._added.mark)):
            if value := values.get(piece):
                text += value
                continue
            for each in re.split("([\ud800-\udbff][\udc00-\udfff])", piece):
                expression = self._expression_for(each)
                if expression is None:
                    text += each
                else:
                    pieces += [_literal(text), expression] if text else [expression]
                    text = ""
        return " ".join([*pieces, _literal(text)] if text else pieces)

    def _expression_for(self, piece: str) -> str | None:
        """The expression for a piece of a marker, or None if that is plain text."""
        if piece in ("$name", "$key", "$id"):
            return "WORD"
        if piece.isspace() and "\n" in piece:
            return "SPACE?"
        if (token := self._added.token_of(piece)) is None:
            return None
        return "" if token in self._eos_ids else self._rule(f"<[{token}]>")  # An end token may follow any whole reply.

    def _rule(self, body: str, attributes: str = "") -> str:
        return self._rules.setdefault(body, f"rule_{len(self._rules)}{attributes}").removesuffix(attributes)


def call_schema(parameters_by_name: Mapping[str, Schema], keys: CallObject) -> dict[str, Any]:
    """A JSON Schema for one call of one of these tools."""
    calls = [
        {
            "type": "object",
            "properties": {
                keys.name_key: {"const": name},
                # An `$id` makes the parameters the root for their own `$ref`s, as they were before being nested here.
                keys.arguments_key: {"$id": f"urn:tool:{index}", "type": "object", **enforceable(parameters)},
            },
            "required": [keys.name_key, keys.arguments_key],
            "additionalProperties": False,
        }
        for index, (name, parameters) in enumerate(parameters_by_name.items())
    ]
    return {"anyOf": calls}


def _loosened(parameters: Schema) -> Schema:
    """The same arguments, each of them optional, and either any string or any value."""
    properties = parameters.get("properties")
    keys = properties if isinstance(properties, Mapping) else ()
    return {"properties": {key: {"type": "string"} if Parameter(parameters, key).is_string else {} for key in keys}}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
