"""From a caller's constraint to a grammar that is known to compile."""

import json
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from foredraft.decoding.errors import InvalidRequestError, first_line
from foredraft.text.grammars.budget import Budget
from foredraft.text.grammars.reply import JSON_WHITESPACE
from foredraft.text.grammars.schemas import enforceable
from foredraft.text.grammars.trial import MAX_COMPILE_SECONDS, find_fault

MAX_SCHEMA_CHARS = 256 * 1024
MAX_REGEX_CHARS = 32 * 1024
MAX_LARK_CHARS = 1024 * 1024

_TRIED_GRAMMARS = 128

_remembered_fault = lru_cache(_TRIED_GRAMMARS)(find_fault)


def read_schema(text: str) -> dict[str, Any]:
    _check_length("json_schema", text, MAX_SCHEMA_CHARS)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"json_schema is not valid JSON: {first_line(error)}") from error
    if not isinstance(schema, dict):
        raise InvalidRequestError("json_schema must be a JSON object")
    return schema


def json_schema_grammar(schema: str) -> str:
    parsed = read_schema(schema)
    try:
        if (rewritten := enforceable(parsed)) is not parsed:
            schema = json.dumps(rewritten)
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_pattern": JSON_WHITESPACE})
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"json_schema is not valid JSON: {first_line(error)}") from error
    return _checked("json_schema", grammar)


def regex_grammar(pattern: str) -> str:
    _check_length("regex", pattern, MAX_REGEX_CHARS)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it without a word.
        raise InvalidRequestError("regex is invalid: it ends in a lone backslash")
    return _checked("regex", LLMatcher.grammar_from_regex(pattern))


def lark_grammar(name: str, source: str) -> str:
    """`source`, if it compiles. `name` is for refusals: what in the request the grammar was made from."""
    _check_length(f"the grammar for {name}", source, MAX_LARK_CHARS)
    return _checked(name, source)


def with_budget(grammar: str | None, budget: Budget) -> str:
    """A grammar that also ends the thought once its budget is spent. `Grammars.matcher` takes it apart again."""
    return json.dumps({"budget": asdict(budget), "grammar": grammar})


def _check_length(name: str, source: str, limit: int) -> None:
    if len(source) > limit:
        raise InvalidRequestError(f"{name} has {len(source)} characters; the limit is {limit}")


def _checked(name: str, grammar: str) -> str:
    try:
        fault = _remembered_fault(grammar)
    except TimeoutError:
        fault = f"takes more than {MAX_COMPILE_SECONDS} seconds to compile"
    if fault is not None:
        raise InvalidRequestError(f"{name} {fault}")
    return grammar
