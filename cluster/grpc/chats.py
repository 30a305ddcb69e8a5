"""Translation of a chat, and of the parts of its reply."""

import datetime
from collections.abc import Iterable
from typing import Any

from foredraft.cluster.api.chat import NO_PARAMETERS, Chat, Reasoning, Tool, ToolChoice, past_call
from foredraft.cluster.api.checks import check_chat_counts
from foredraft.cluster.api.json_reader import JsonReader
from foredraft.cluster.grpc.wire import optional
from foredraft.decoding.errors import FieldError, InvalidRequestError
from foredraft.protos import decoder_pb2 as pb
from foredraft.text.replies.parts import Arguments, CallEnd, CallStart, Content, Part, Thought


def read_chat(chat: pb.Chat) -> Chat:
    check_chat_counts(len(chat.messages), len(chat.tools), sum(len(each.tool_calls) for each in chat.messages))
    reader = JsonReader("the tools' parameters and the calls' arguments", allow_inf_nan=True)
    return Chat(
        messages=[_message(each, reader) for each in chat.messages],
        tools=[_tool(each, reader) for each in chat.tools],
        tool_choice=_tool_choice(chat),
        parallel_calls=optional(chat, "parallel_tool_calls") is not False,
        stream_calls=chat.stream_tool_calls,
        reasoning=Reasoning(
            optional(chat, "separate_reasoning"), chat.reasoning_effort or None, optional(chat, "thinking_token_budget")
        ),
        template_kwargs=_json_object(chat.chat_template_kwargs, "chat_template_kwargs", reader),
        add_generation_prompt=optional(chat, "add_generation_prompt"),
        continue_final_message=chat.continue_final_message,
        date=_date(chat.date) if chat.date else None,
    )


def write_parts(parts: Iterable[Part]) -> dict[str, Any]:
    """The fields of a `GenerateResponse` that the parts come to. The parts of one call become one."""
    thought, content = "", ""
    calls: dict[int, pb.ToolCallPart] = {}
    for part in parts:
        match part:
            case Thought(text):
                thought += text
            case Content(text):
                content += text
            case CallStart(index, call_id, name):
                calls[index] = pb.ToolCallPart(index=index, id=call_id, name=name)
            case Arguments(index, text):
                calls.setdefault(index, pb.ToolCallPart(index=index)).arguments += text
            case CallEnd(index, True):
                calls.setdefault(index, pb.ToolCallPart(index=index)).complete = True
    return {"reasoning_content": thought, "content": content, "tool_calls": calls.values()}


def _message(message: pb.ChatMessage, reader: JsonReader) -> dict[str, Any]:
    """A message in the shape that chat templates take."""
    extras = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [past_call(call.id, call.name, call.arguments, reader) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": message.content} | {key: value for key, value in extras.items() if value}


def _tool(tool: pb.Tool, reader: JsonReader) -> Tool:
    parameters = _json_object(tool.parameters, "a tool's parameters", reader) if tool.parameters else NO_PARAMETERS
    return Tool(tool.name, tool.description, parameters, tool.strict)


def _tool_choice(chat: pb.Chat) -> ToolChoice | None:
    match chat.tool_choice, chat.tool_name:
        case "", "":
            return None
        case "auto", "":
            return ToolChoice("auto")
        case "none", "":
            return ToolChoice("none")
        case "" | "required", name:
            return ToolChoice("required", name or None)
    raise FieldError("tool_choice", "must be auto, required or none, and only required goes with a tool_name")


def _json_object(text: str, what: str, reader: JsonReader) -> dict[str, Any]:
    value = reader.read_object(text)
    if value is None:
        raise InvalidRequestError(f"{what} must be a JSON object, nested at most 200 deep")
    return value


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise FieldError("date", "must be a day such as 2026-03-01") from None
