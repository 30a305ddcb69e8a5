"""What a tool's schema says of one argument, for the formats that write a string without quotes."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]

_MAX_BRANCHES = 64  # It also ends a `$ref` that leads to itself.
_MAX_REF_CHARS = 256  # Like the limit above, it spares the event loop, on which each argument is read.
_STRING_CONSTRAINTS = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "not"}
_KEYWORDS = {"type", "anyOf", "oneOf", *_STRING_CONSTRAINTS}  # All that matter here, beside `$ref`.


class Parameter:
    """One argument of a tool, as its schema describes it."""

    def __init__(self, parameters: Schema, key: str) -> None:
        """`parameters` is the schema of all the tool's arguments. It is a caller's, and may be malformed."""
        schema = _member(_member(parameters, "properties"), key)
        self._branches = list(islice(_branches(schema, parameters), _MAX_BRANCHES))
        self._types = {kind for branch in self._branches for kind in _types(branch)}
        self.is_nullable = "null" in self._types
        self.is_string = self._types - {"null"} == {"string"}
        self.is_free_text = self.is_string and not any(map(_constrains_strings, self._branches))

    @property
    def choices(self) -> list[str] | None:
        """The strings that it may be, if its schema lists them and allows nothing else."""
        listed = self._branches[0].get("enum")
        if len(self._branches) == 1 and self._types == {"string"} and isinstance(listed, list):
            return [each for each in listed if isinstance(each, str)]
        return None

    def value_of(self, text: str) -> Any:
        """The value that `text` stands for."""
        if self.is_nullable and text.strip() in ("null", "None"):
            return None
        if self.is_free_text or text in (self.choices or ()):
            return text
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
                value = parse(text.strip())
                json.dumps(value, allow_nan=False)
                # A grammar can hold a string to its pattern only within quotes.
                if isinstance(value, str) or not self.is_string:
                    return value
        return text


def _member(schema: Schema, key: str) -> Schema:
    value = schema.get(key)
    return value if isinstance(value, Mapping) else {}


def _constrains_strings(schema: Schema) -> bool:
    return any(keyword in schema for keyword in _STRING_CONSTRAINTS)


def _branches(schema: Schema, root: Schema) -> Iterator[Schema]:
    """The schemas of which a value must match one. Where there are too many, an empty one stands for the rest."""
    waiting = [schema]
    for _ in range(_MAX_BRANCHES - 1):
        if not waiting:
            return
        schema = waiting.pop(0)
        alternatives = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(reference := schema.get("$ref"), str):
            target = root
            for step in reference[:_MAX_REF_CHARS].split("/")[1:]:
                target = _member(target, step)
            merged = {key: each[key] for each in (target, schema) for key in _KEYWORDS if key in each}
            waiting.append(merged | {"$ref": target.get("$ref")})
        elif isinstance(alternatives, list) and not _constrains_strings(schema):
            waiting += [each if isinstance(each, Mapping) else {} for each in alternatives[:_MAX_BRANCHES]]
        else:
            yield schema
    yield {}


def _types(schema: Schema) -> list[str]:
    match schema:
        case {"type": str(kind)}:
            return [kind]
        case {"type": list(kinds)}:
            return list(map(str, kinds[:_MAX_BRANCHES]))
        case {"enum": list(values)} if set(map(type, values)) <= {str}:
            return ["string"]
    return ["any"]
