"""From a request body to a `Query`."""

import json
import re
from typing import Any

from pydantic_core import to_json

from foredraft.cluster.api.chat import Chat, Tool
from foredraft.cluster.api.checks import check_count
from foredraft.cluster.api.json_reader import JsonReader
from foredraft.cluster.api.query import JsonSchema, Query, Regex
from foredraft.cluster.http.bodies import (
    ChatBody,
    CompletionBody,
    FieldError,
    GenerationBody,
    Message,
    PastToolCall,
    ResponseFormat,
    SpeculationOptions,
)
from foredraft.cluster.http.tools import ToolUse
from foredraft.decoding.request import SAMPLING_OPTIONS, Exact, Margin, Mode, Rejection, Rule, Speculation, TopK
from foredraft.text.grammar import MAX_SCHEMA_CHARS

_TOKEN_ID = re.compile("0|[1-9][0-9]{0,17}")


def completion_query(body: CompletionBody) -> Query:
    return _query(body, body.prompt, body.max_tokens, body.logprobs, _constraint(body.response_format))


def chat_query(body: ChatBody, tools: ToolUse | None) -> Query:
    if body.top_logprobs and not body.logprobs:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if body.max_tokens not in (None, max_tokens):
        raise FieldError("max_tokens", "differs from max_completion_tokens; give one of them")
    constraint = _constraint(body.response_format)
    if tools is not None and constraint is not None:
        raise FieldError("response_format", "would rule out tool calls; it needs tool_choice 'none'")
    if tools is not None and tools.call_schema is not None:
        constraint = _schema_constraint(tools.call_schema)
    arguments = JsonReader("the arguments of tool calls")
    messages = [_message(f"messages.{index}", message, arguments) for index, message in enumerate(body.messages)]
    return _query(
        body,
        Chat(messages, [Tool(**each["function"]) for each in tools.definitions] if tools else ()),
        max_tokens,
        body.top_logprobs if body.logprobs else None,
        constraint,
    )


def _query(
    body: GenerationBody,
    given: str | list[int] | Chat,
    max_tokens: int | None,
    logprobs: int | None,
    constraint: JsonSchema | Regex | None,
) -> Query:
    if not all(map(_TOKEN_ID.fullmatch, body.logit_bias)):
        raise FieldError("logit_bias", "its keys must be token ids")
    return Query(
        input=given,
        model=body.model,
        n=body.n,
        sampling=body.model_dump(include=set(SAMPLING_OPTIONS), exclude_none=True),
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        stop=body.stop,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        speculation=_speculation(body.speculation),
        prediction=_prediction(body),
        logprobs=logprobs,
        constraint=constraint,
        cache_salt=body.cache_salt,
    )


def _prediction(body: GenerationBody) -> str:
    if body.prediction is None:
        return body.speculation.prediction
    if body.speculation.prediction:
        raise FieldError("prediction", "is also given in speculation; give one of them")
    return "".join(part.text for part in body.prediction.content)


def _message(field: str, message: Message, arguments: JsonReader) -> dict[str, Any]:
    """A message as chat templates take it. `field` is its path in the body, for refusals."""
    if message.content is None and message.role != "assistant":
        raise FieldError(f"{field}.content", "Field required")
    if message.tool_calls and message.role != "assistant":
        raise FieldError(f"{field}.tool_calls", "only an assistant message has them")
    if (message.tool_call_id is not None) != (message.role == "tool"):
        raise FieldError(f"{field}.tool_call_id", "a tool message needs it, and no other takes it")
    made = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
    made["content"] = "\n".join(part.text for part in message.content or ())
    if message.tool_calls:
        calls = enumerate(message.tool_calls)
        made["tool_calls"] = [_call(f"{field}.tool_calls.{index}", call, arguments) for index, call in calls]
    return made


def _call(field: str, call: PastToolCall, reader: JsonReader) -> dict[str, Any]:
    """A past tool call as chat templates take it: its arguments are an object, where OpenAI has a string."""
    arguments = reader.read_object(call.function.arguments)
    if arguments is None:
        raise FieldError(f"{field}.function.arguments", "must be a string that holds a JSON object")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _constraint(wanted: ResponseFormat) -> JsonSchema | Regex | None:
    _check_goes_with("response_format.json_schema", wanted.json_schema, "type", wanted.type, "json_schema")
    _check_goes_with("response_format.regex", wanted.regex, "type", wanted.type, "regex")
    if wanted.json_schema is not None:
        return _schema_constraint(wanted.json_schema.definition)
    if wanted.regex is not None:
        return Regex(wanted.regex)
    return JsonSchema('{"type": "object"}') if wanted.type == "json_object" else None


def _schema_constraint(schema: dict[str, Any]) -> JsonSchema:
    # `json` is slow with numbers and holds the GIL, so the length is first checked on a faster and more compact text.
    check_count("json_schema", len(to_json(schema).decode()), "characters", MAX_SCHEMA_CHARS)
    return JsonSchema(json.dumps(schema, ensure_ascii=False))


def _speculation(options: SpeculationOptions) -> Speculation:
    _check_goes_with("speculation.k", options.k, "rule", options.rule, "top_k")
    _check_goes_with("speculation.delta", options.delta, "rule", options.rule, "margin")
    rule: Rule = Rejection() if options.rule == "rejection" else Exact()
    if options.k is not None:
        rule = TopK(options.k)
    if options.delta is not None:
        rule = Margin(options.delta)
    return Speculation(Mode(options.mode), options.max_draft_tokens, rule)


def _check_goes_with(field: str, value: object, selector: str, selected: str, owner: str) -> None:
    """`field` must be given if the sibling field `selector` has the value `owner`, and only then."""
    if (value is not None) != (selected == owner):
        raise FieldError(field, f"the {selector} {owner!r} needs it, and no other takes it")
