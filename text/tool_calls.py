"""Reading a model's tool calls out of its text."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.stops import StopScanner

_MAX_OPENERS = 1024  # That are read in one reply. One that opens no call costs a pass over all the text before it.


@dataclass(frozen=True)
class ToolSyntax:
    """What surrounds a call's JSON once special tokens are dropped. With no opener, calls must open the reply."""

    opener: str = ""
    closer: str = ""


TAGGED = ToolSyntax("<tool_call>", "</tool_call>")  # Qwen, Hermes
BARE = ToolSyntax()  # Llama 3


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.


class ToolCallParser:
    """Lets content through until a call may have begun, and parses the rest in one go at the end.

    So the result cannot depend on how the text was split, and what turns out to be no call is still content.
    """

    def __init__(self, syntax: ToolSyntax, names: Collection[str]) -> None:
        self._syntax = syntax
        self._names = names
        self._scanner = StopScanner([syntax.opener] if syntax.opener else [])
        self._undecided = not syntax.opener  # Nothing but whitespace so far, in a syntax with no opener.
        self._in_calls = False
        self._held: list[str] = []

    def feed(self, piece: str) -> str:
        """The content that is now safe to show."""
        if self._undecided and (first := piece.lstrip()[:1]):
            self._undecided, self._in_calls = False, first in "{["
            if not self._in_calls:
                piece, self._held = "".join(self._held) + piece, []
        if self._undecided or self._in_calls:
            self._held.append(piece)
            return ""
        content, calls = self._scanner.feed(piece)
        if calls is not None:
            self._in_calls, self._held = True, [calls]
        return content

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The remaining content, and the calls."""
        text = self._scanner.flush() + "".join(self._held)
        # Without the look-behind, a search would go over a run of whitespace again from each of its characters.
        opener = re.compile(rf"(?:(?<!\s)\s+)?{re.escape(self._syntax.opener)}\s*")
        closer = re.compile(rf"\s*(?:{re.escape(self._syntax.closer)}|\Z)[\s;]*")
        content: list[str] = []
        calls: list[ToolCall] = []
        position = 0
        for _ in range(_MAX_OPENERS):
            if not (opened := opener.search(text, position)):
                break
            found, end = self._read_calls(text, opened.end())
            if found and (closed := closer.match(text, end)):
                content.append(text[position : opened.start()])
                calls += found
                position = closed.end()
            elif self._syntax.opener:
                content.append(text[position : opened.end()])
                position = opened.end()
            else:
                break
        return "".join(content) + text[position:], calls

    def _read_calls(self, text: str, start: int) -> tuple[list[ToolCall], int]:
        """The call or list of calls at `start`, if there is one, and where it ends."""
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            return [self._as_call(item) for item in (value if isinstance(value, list) else [value])], end
        except (ValueError, RecursionError):
            return [], start

    def _as_call(self, value: Any) -> ToolCall:
        match value:
            case {"name": str(name)} if name in self._names:
                arguments = value.get("arguments", value.get("parameters", {}))
                if isinstance(arguments, dict):
                    return ToolCall(name, json.dumps(arguments, allow_nan=False))
        raise ValueError("not a call of a known tool")


def call_schema(parameters_by_name: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A JSON Schema for one call of one of these tools, in the `BARE` syntax."""
    calls = [
        {
            "type": "object",
            # An `$id` makes the parameters the root for their own `$ref`s, as they were before being nested here.
            "properties": {"name": {"const": name}, "arguments": {"$id": f"urn:tool:{index}", **parameters}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, (name, parameters) in enumerate(parameters_by_name.items())
    ]
    return {"anyOf": calls}


def find_tool_syntax(transcript: Callable[[Sequence[Any], Sequence[Any], bool], str]) -> ToolSyntax | None:
    """The syntax in which we can read back a call that a chat template writes, if it shows the model tools at all.

    `transcript(messages, tools, open_reply)` gives the template's text.
    """
    name, arguments = "look_up_word", {"word": "draft"}
    parameters = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
    tools = [{"type": "function", "function": {"name": name, "description": "Defines.", "parameters": parameters}}]
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": name, "arguments": arguments}}
    question = {"role": "user", "content": "What is a draft?"}
    try:
        prompt = transcript([question], tools, True)
        answered = transcript([question, {"role": "assistant", "content": "", "tool_calls": [call]}], tools, False)
    except InvalidRequestError:
        return None
    if name not in prompt:
        return None
    # A tagged call can be anywhere after the question, but a bare one must open the reply.
    shared = next(end for end in range(len(prompt), -1, -1) if answered.startswith(prompt[:end]))
    for syntax, reply in (TAGGED, answered.rpartition(question["content"])[2]), (BARE, answered[shared:]):
        parser = ToolCallParser(syntax, [name])
        parser.feed(reply)
        if parser.finish()[1] == [ToolCall(name, json.dumps(arguments))]:
            return syntax
    return None
