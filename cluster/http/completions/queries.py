"""From a request to /v1/chat/completions or /v1/completions to a `Query`."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from pydantic_core import to_json

from foredraft.cluster.api.chat import Chat, Reasoning, Tool, ToolChoice, past_call
from foredraft.cluster.api.checks import check_count
from foredraft.cluster.api.json_reader import JsonReader
from foredraft.cluster.api.query import JsonSchema, Query, Regex
from foredraft.cluster.http.bodies import check_goes_with
from foredraft.cluster.http.completions.bodies import (
    ChatBody,
    ChatFields,
    CompletionBody,
    GenerationBody,
    Message,
    ResponseFormat,
)
from foredraft.decoding.errors import FieldError
from foredraft.text.grammars.constraints import MAX_SCHEMA_CHARS

T = TypeVar("T")

_TOKEN_ID = re.compile("0|[1-9][0-9]{0,17}")


def completion_query(body: CompletionBody) -> Query:
    first, *others = body.prompts
    return replace(_query(body, first, body.max_tokens, body.logprobs), echo=body.echo, more_prompts=others)


def chat_query(body: ChatBody) -> Query:
    if body.top_logprobs and not body.logprobs:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    max_tokens = _one_value({"max_completion_tokens": body.max_completion_tokens, "max_tokens": body.max_tokens})
    budgets = body.model_dump(include={"thinking_token_budget", "thinking_budget_tokens", "thinking_budget"})
    budget = _one_value(budgets | {"reasoning.max_tokens": body.reasoning.max_tokens})
    chat = chat_of(body)
    chat = replace(
        chat,
        parallel_calls=body.parallel_tool_calls,
        stream_calls=body.stream and body.stream_tool_calls,
        reasoning=replace(chat.reasoning, separate=body.separate_reasoning, budget=budget),
    )
    return _query(body, chat, max_tokens, body.top_logprobs if body.logprobs else None)


def chat_of(body: ChatFields) -> Chat:
    arguments = JsonReader("the arguments of tool calls")
    functions = [tool.function for tool in body.tools]
    effort = _one_value({"reasoning_effort": body.reasoning_effort, "reasoning.effort": body.reasoning.effort})
    return Chat(
        messages=[_message(f"messages.{index}", message, arguments) for index, message in enumerate(body.messages)],
        tools=[Tool(each.name, each.description, each.parameters, each.strict) for each in functions],
        tool_choice=_tool_choice(body),
        reasoning=Reasoning(effort=effort),
        template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        date=body.date,
    )


def _one_value(by_name: Mapping[str, T | None]) -> T | None:
    """The value of an option that has several names."""
    given = [(name, value) for name, value in by_name.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise FieldError(name, f"differs from {given[0][0]}; give one of them")
    return given[0][1] if given else None


def _tool_choice(body: ChatFields) -> ToolChoice:
    choice = body.tool_choice
    check_goes_with("tool_choice.function", choice.function, "type", choice.type, "function")
    mode = "required" if choice.type == "function" else choice.type
    return ToolChoice(mode, choice.function.name if choice.function else None)


def _query(body: GenerationBody, given: str | list[int] | Chat, max_tokens: int | None, logprobs: int | None) -> Query:
    if not all(map(_TOKEN_ID.fullmatch, body.logit_bias)):
        raise FieldError("logit_bias", "its keys must be token ids")
    return Query(
        input=given,
        n=body.n,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        max_tokens=max_tokens,
        stop=body.stop,
        stop_token_ids=body.stop_token_ids,
        prediction=_prediction(body),
        logprobs=logprobs,
        constraint=_constraint(body.response_format),
        **body.query_fields(),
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
    if thought := message.reasoning_content or message.reasoning:
        if message.role != "assistant":
            raise FieldError(f"{field}.reasoning_content", "only an assistant message has it")
        made["reasoning_content"] = thought
    if message.tool_calls:
        made["tool_calls"] = [
            past_call(call.id, call.function.name, call.function.arguments, arguments) for call in message.tool_calls
        ]
    return made


def _constraint(wanted: ResponseFormat) -> JsonSchema | Regex | None:
    check_goes_with("response_format.json_schema", wanted.json_schema, "type", wanted.type, "json_schema")
    check_goes_with("response_format.regex", wanted.regex, "type", wanted.type, "regex")
    if wanted.json_schema is not None:
        return _schema_constraint(wanted.json_schema.definition)
    if wanted.regex is not None:
        return Regex(wanted.regex)
    return JsonSchema('{"type": "object"}') if wanted.type == "json_object" else None


def _schema_constraint(schema: dict[str, Any]) -> JsonSchema:
    # `json` is slow with numbers and holds the GIL, so the length is first checked on a faster and more compact text.
    check_count("json_schema", len(to_json(schema).decode()), "characters", MAX_SCHEMA_CHARS)
    return JsonSchema(json.dumps(schema, ensure_ascii=False))
