"""A query as the gRPC request that asks for the same, for the receipt of a call that came another way."""

import json
from collections.abc import Mapping
from typing import Any

from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.query import JsonSchema, Query, Regex
from foredraft.decoding.request import Exact, Margin, Mode, Rejection, Speculation, TopK
from foredraft.protos import decoder_pb2 as pb

_MAX_INT32 = 2**31 - 1  # A larger count means the same as this one.
_RULES = {Exact: "exact", Rejection: "rejection", TopK: "top_k", Margin: "margin"}


def to_request(query: Query) -> pb.GenerateRequest:
    """The inverse of `to_query`, for a query that the service has accepted with a receipt."""
    counts = {"top_k": _count(int(query.sampling["top_k"]))} if "top_k" in query.sampling else {}
    request = pb.GenerateRequest(
        sampling={**query.sampling, **counts, "logit_bias": query.logit_bias},
        stopping=pb.Stopping(
            max_tokens=_count(query.max_tokens),
            min_tokens=query.min_tokens,
            stop=query.stop,
            stop_token_ids=query.stop_token_ids,
            ignore_eos=query.ignore_eos,
        ),
        speculation=_speculation(query.speculation),
        logprobs=query.logprobs,
        model=query.model,
        n=query.n,
        echo=query.echo,
        expected_fingerprint=query.expected_fingerprint,
    )
    match query.input:
        case str(prompt):
            request.prompt = prompt
        case Chat() as chat:
            request.chat.CopyFrom(_chat(chat))
        case ids:
            request.tokens.ids.extend(ids)
    match query.constraint:
        case JsonSchema(text):
            request.constraint.json_schema = text
        case Regex(pattern):
            request.constraint.regex = pattern
    return request


def _speculation(speculation: Speculation) -> pb.Speculation:
    mode = "MODE_UNSPECIFIED" if speculation.mode is Mode.AUTO else f"MODE_{speculation.mode.name}"
    rule: dict[str, Any] = {_RULES[type(speculation.rule)]: vars(speculation.rule)}
    return pb.Speculation(mode=mode, max_draft_tokens=speculation.max_draft_tokens, **rule)


def _chat(chat: Chat) -> pb.Chat:
    return pb.Chat(
        messages=map(_message, chat.messages),
        tools=[vars(tool) | {"parameters": _json(tool.parameters)} for tool in chat.tools],
        tool_choice=chat.tool_choice.mode if chat.tool_choice else None,
        tool_name=chat.tool_choice.name if chat.tool_choice else None,
        parallel_tool_calls=chat.parallel_calls,
        stream_tool_calls=chat.stream_calls,
        separate_reasoning=chat.reasoning.separate,
        reasoning_effort=chat.reasoning.effort,
        thinking_token_budget=_count(chat.reasoning.budget),
        chat_template_kwargs=_json(chat.template_kwargs) if chat.template_kwargs else None,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        date=chat.date.isoformat() if chat.date else None,
    )


def _message(message: Mapping[str, Any]) -> pb.ChatMessage:
    calls = [
        pb.ToolCall(id=call["id"], name=call["function"]["name"], arguments=_json(call["function"]["arguments"]))
        for call in message.get("tool_calls", ())
    ]
    return pb.ChatMessage(**{**message, "tool_calls": calls})


def _json(value: Mapping[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)


def _count(value: int | None) -> int | None:
    return None if value is None else min(value, _MAX_INT32)
