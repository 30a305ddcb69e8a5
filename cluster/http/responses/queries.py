"""From a request to /v1/responses to a `Query`."""

from collections.abc import Iterable, Sequence
from typing import Any

from foredraft.cluster.api.chat import Chat, Reasoning, Tool, ToolChoice
from foredraft.cluster.api.query import Query
from foredraft.cluster.http.history import History
from foredraft.cluster.http.responses import bodies
from foredraft.cluster.http.responses.tools import CUSTOM_INPUT, OfferedTool, function_name
from foredraft.decoding.errors import FieldError


def responses_query(body: bodies.ResponsesBody, offered: Sequence[OfferedTool]) -> Query:
    tools, tool_choice = _tool_use(body, [each.function for each in offered])
    chat = Chat(
        _messages(body),
        tools,
        tool_choice,
        parallel_calls=body.parallel_tool_calls,
        stream_calls=True,
        reasoning=Reasoning(separate=True, effort=body.reasoning.effort),
        template_kwargs=body.chat_template_kwargs,
        date=body.date,
    )
    return body.query(chat, body.max_output_tokens, _schema(body.text.format))


def _messages(body: bodies.ResponsesBody) -> list[dict[str, Any]]:
    history = History()
    if body.instructions:
        history.add_text("system", body.instructions)
    for item in body.input:
        match item:
            case bodies.MessageItem():
                history.add_text(item.role, _text(item.content))
            case bodies.ReasoningItem():
                history.add_thought(_text(item.content) or item.packed or _text(item.summary))
            case bodies.FunctionCallItem():
                history.add_call(item.call_id, function_name(item.name, item.namespace), item.arguments)
            case bodies.CustomCallItem():
                history.add_call(item.call_id, function_name(item.name, item.namespace), {CUSTOM_INPUT: item.input})
            case bodies.CallOutputItem():
                history.add_result(item.call_id, _text(item.output))
    return history.messages


def _text(parts: Iterable[bodies.TextPart | bodies.RefusalPart]) -> str:
    return "\n".join(part.text for part in parts)


def _tool_use(body: bodies.ResponsesBody, tools: list[Tool]) -> tuple[list[Tool], ToolChoice]:
    """The tools that the model is shown, and what it is to do with them."""
    choice = body.tool_choice
    if isinstance(choice, bodies.ToolMode):
        return tools, ToolChoice(choice.type)
    if isinstance(choice, bodies.NamedTool):
        return tools, ToolChoice("required", function_name(choice.name, choice.namespace))
    allowed = {function_name(tool.name, tool.namespace) for tool in choice.tools}
    if missing := allowed - {tool.name for tool in tools}:
        raise FieldError("tool_choice", f"allows {min(missing)[:128]!r}, which is not among the tools")
    return [tool for tool in tools if tool.name in allowed], ToolChoice(choice.mode)


def _schema(wanted: bodies.PlainFormat | bodies.SchemaFormat) -> dict[str, Any] | None:
    if isinstance(wanted, bodies.SchemaFormat):
        return wanted.definition
    return {"type": "object"} if wanted.type == "json_object" else None
