"""From a request to /v1/messages to a `Query`."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic_core import to_json

from foredraft.cluster.api.chat import Chat, Reasoning, Tool, ToolChoice
from foredraft.cluster.api.query import Query
from foredraft.cluster.api.reply_plan import shown_chat
from foredraft.cluster.http.agent_options import schema_constraint
from foredraft.cluster.http.anthropic import bodies
from foredraft.cluster.http.history import History
from foredraft.decoding.errors import FieldError

# Claude Code's first system block is meant for Anthropic's servers. It varies, so it would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_TOOL_MODES: dict[str, Literal["auto", "required", "none"]] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}


def messages_query(body: bodies.MessagesBody) -> Query:
    return body.query(_chat(body), body.max_tokens, _schema(body), body.stop_sequences)


def counted_chat(body: bodies.CountTokensBody) -> Chat:
    """The chat as the model would see it in a call to /v1/messages."""
    return shown_chat(_chat(body), schema_constraint(_schema(body)))


def _schema(body: bodies.CountTokensBody) -> dict[str, Any] | None:
    if body.output_format and body.output_config.format:
        raise FieldError("output_format", "is also given in output_config; give one of them")
    wanted = body.output_config.format or body.output_format
    return wanted.definition if wanted else None


def _chat(body: bodies.CountTokensBody) -> Chat:
    messages = _messages(body)
    last = messages[-1] if messages else {}
    is_prefill = last.get("role") == "assistant" and "tool_calls" not in last
    if is_prefill and not last["content"]:  # There is nothing to go on from, so the reply begins afresh.
        messages, is_prefill = messages[:-1], False
    return Chat(
        messages,
        _tools(body),
        ToolChoice(_TOOL_MODES[body.tool_choice.type], body.tool_choice.name),
        parallel_calls=not body.tool_choice.disable_parallel_tool_use,
        stream_calls=True,
        reasoning=_reasoning(body),
        template_kwargs=body.chat_template_kwargs,
        date=body.date,
        continue_final_message=is_prefill,
    )


def _messages(body: bodies.CountTokensBody) -> list[dict[str, Any]]:
    history = History()
    for block in body.system:
        is_billing_header = block.text.startswith(_BILLING_HEADER) and "\n" not in block.text.strip()
        if block.text and not is_billing_header:
            history.add_text("system", block.text)
    last_user = max((place for place, each in enumerate(body.messages) if each.role == "user"), default=0)
    thoughts_from = _first_kept_thought(body)
    for place, message in enumerate(body.messages):
        is_cleared = message.role == "system" and message.clear_at == "next_user_message" and place < last_user
        if not is_cleared:
            _add_message(history, message, keep_thoughts=place >= thoughts_from)
    return history.messages


def _add_message(history: History, message: bodies.Message, keep_thoughts: bool) -> None:
    if message.role != "system" and not message.content:  # As a reply that had nothing to say comes back.
        history.add_text(message.role, "")
    # Results must follow their calls, whatever a user's message has before them.
    for block in sorted(message.content, key=lambda block: not isinstance(block, bodies.ToolResult)):
        match block:
            case bodies.Text():
                history.add_text(message.role, block.text)
            case bodies.Thinking() if keep_thoughts:
                history.add_thought(block.thinking or block.packed)
            case bodies.ToolUse():
                history.add_call(block.id, block.name, block.input)
            case bodies.ToolResult():
                history.add_result(block.tool_use_id, _result_text(block))


def _result_text(result: bodies.ToolResult) -> str:
    """A tool's result as text. That tells of a failure or a found tool, for which chat templates have no place."""
    text = "\n".join(
        block.text if isinstance(block, bodies.Text) else f"The tool {block.tool_name} is now available."
        for block in result.content
    )
    return f"Error: {text}" if result.is_error else text


def _first_kept_thought(body: bodies.CountTokensBody) -> int:
    """The place of the first message whose thoughts stay. A turn lasts until the user sends more than results."""
    kept = [edit.keep.value for edit in body.context_management.edits if edit.keep.type == "thinking_turns"]
    if not kept:
        return 0
    thinking_turns: list[int] = []  # Where each begins.
    turn = 0
    for place, message in enumerate(body.messages):
        if message.role == "user" and not _has(message.content, bodies.ToolResult):
            turn = place
        elif _has(message.content, bodies.Thinking) and turn not in thinking_turns[-1:]:
            thinking_turns.append(turn)
    return min(thinking_turns[-min(kept) :], default=0)


def _has(blocks: Sequence[bodies.Block], kind: type[bodies.Block]) -> bool:
    return any(isinstance(block, kind) for block in blocks)


def _tools(body: bodies.CountTokensBody) -> list[Tool]:
    """The tools on offer at the end of the conversation, which may have found, added and removed some."""
    shown = {tool.name for tool in body.tools if not tool.defer_loading}
    defined: dict[str, bodies.Tool] = {}  # Within the conversation.
    for block in (block for message in body.messages for block in message.content):
        match block:
            case bodies.ToolResult():
                shown.update(each.tool_name for each in block.content if isinstance(each, bodies.ToolReference))
            case bodies.ToolAddition(tool=bodies.DeclaredTool(name=name)):
                shown.add(name)
            case bodies.ToolAddition(tool=bodies.InlineTool(definition=tool)):
                defined[tool.name] = tool
                shown.add(tool.name)
            case bodies.ToolRemoval():
                shown.discard(block.tool.name)
    declared = (tool for tool in body.tools if tool.name not in defined)
    return [_tool(tool) for tool in (*declared, *defined.values()) if tool.name in shown]


def _tool(tool: bodies.Tool) -> Tool:
    examples = "".join(f"\nExample input: {to_json(example).decode()}" for example in tool.input_examples)
    return Tool(tool.name, tool.description + examples, tool.input_schema, tool.strict)


def _reasoning(body: bodies.CountTokensBody) -> Reasoning:
    effort = body.output_config.effort
    for message in body.messages:
        effort = message.output_config.effort or effort
    if body.thinking is None:
        return Reasoning(separate=True, effort=effort)
    if body.thinking.type == "disabled":
        return Reasoning(separate=True, effort="none")
    # Some templates think only when they are asked to, and an effort asks. "high" is Anthropic's default.
    return Reasoning(separate=True, effort=effort or "high", budget=body.thinking.budget_tokens)
