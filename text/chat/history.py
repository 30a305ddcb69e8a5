"""Reshaping a conversation where its chat template would refuse a part of it, or silently drop one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.text.replies.formats import CallFormat
from foredraft.text.replies.writer import write_calls

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Quirks:
    """What a template cannot take."""

    one_system_message: bool = False
    system_message_anywhere: bool = False  # Else that one must be the first.
    one_call_a_turn: bool = False
    no_content_beside_thought_and_call: bool = False
    needs_thought: bool = False  # In each of the assistant's turns, though it may be empty.
    calls_written_as: CallFormat | None = None  # It writes no calls, so they go into the content in this format.


def fit(messages: Messages, quirks: Quirks) -> list[Message]:
    """The same conversation, in a shape that a template with these quirks renders whole."""
    # Templates paste or drop a role that they do not know, and "developer" is OpenAI's newer word for "system".
    fitted = [{**each, "role": "system"} if each["role"] == "developer" else dict(each) for each in messages]
    is_taken_as_it_is = quirks.system_message_anywhere and sum(each["role"] == "system" for each in fitted) == 1
    if quirks.one_system_message and not is_taken_as_it_is:
        fitted = _with_one_system_message(fitted)
    if quirks.one_call_a_turn:
        fitted = list(_with_one_call_a_turn(fitted))
    for message in fitted:
        if quirks.needs_thought and message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
        if not message.get("tool_calls"):
            continue
        if quirks.calls_written_as:
            calls = write_calls(quirks.calls_written_as, [call["function"] for call in message.pop("tool_calls")])
            message["content"] = _joined(message["content"], calls, "\n")
        elif quirks.no_content_beside_thought_and_call and message.get("reasoning_content"):
            message |= {"reasoning_content": _joined(message["reasoning_content"], message["content"]), "content": ""}
    return fitted


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Join the system messages that open the chat. A later one stays in its place, as a part of the user's turn."""
    groups: list[tuple[Message, list[str]]] = []  # Each message to be, with the contents that make it up.
    follows_system = False
    for message in messages:
        is_system = message["role"] == "system"
        opens_chat = not groups or groups[-1][0]["role"] == "system"
        role = "user" if is_system and not opens_chat else message["role"]
        if groups and groups[-1][0]["role"] == role and (is_system or follows_system):
            groups[-1][1].append(message["content"])
        else:
            groups.append((message | {"role": role}, [message["content"]]))
        follows_system = is_system
    return [message | {"content": "\n\n".join(contents)} for message, contents in groups]


def _with_one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Give each call a turn of its own, followed by its result."""
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while position < len(messages) and messages[position]["role"] == "tool":
            results.setdefault(messages[position].get("tool_call_id"), []).append(messages[position])
            position += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if answers := results.get(call["id"]):
                yield answers.pop(0)
        for unclaimed in results.values():
            yield from unclaimed


def _joined(first: str, second: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, (first, second)))
