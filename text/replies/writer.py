"""Writing tool calls as their model would, for a chat template that does not."""

import json
from collections.abc import Mapping, Sequence
from string import Template
from typing import Any

from foredraft.text.replies.formats import CallFormat, CallObject, JsonArguments, ListedArguments


def write_calls(format: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """The text of calls in one of `WRITTEN_BY_CALLER`. Each function has a "name" and "arguments"."""
    calls = [_call(format, index, each["name"], each["arguments"]) for index, each in enumerate(functions)]
    if format.listed:
        calls = [f"[{', '.join(calls)}]"]
    elif format.repeats:
        calls = ["".join(calls)]
    return "\n".join(format.opener + section + format.closer for section in calls)


def _call(format: CallFormat, index: int, name: str, arguments: Mapping[str, Any]) -> str:
    match format.arguments:
        case CallObject(name_key, arguments_key):
            return _json({name_key: name, arguments_key: arguments})
        case JsonArguments():
            body = _json(arguments)
        case ListedArguments(opener):
            body = ", ".join(Template(opener).substitute(key=key) + _json(value) for key, value in arguments.items())
        case _:
            raise NotImplementedError(f"calls in the format of {format.name} are not written")
    return Template(format.heads[0]).substitute(name=name, id=index) + body + format.tail


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
