"""Putting a conversation that comes as items or blocks together into the messages of a `Chat`."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.cluster.api.chat import past_call
from foredraft.cluster.api.json_reader import JsonReader

_PACKED = "foredraft.1."


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    answered_call: str | None = None

    @property
    def message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": "\n\n".join(self.texts)}
        if self.thoughts:
            message["reasoning_content"] = "\n\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.answered_call is not None:
            message["tool_call_id"] = self.answered_call
        return message


class History:
    """What one role says in a row becomes one message, since many templates want the roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._arguments = JsonReader("the arguments of tool calls")

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [turn.message for turn in self._turns]

    def add_text(self, role: str, text: str) -> None:
        turn = self._turn_of(role)
        if text:
            turn.texts.append(text)

    def add_thought(self, text: str) -> None:
        if text:
            self._turn_of("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Mapping[str, Any]) -> None:
        self._turn_of("assistant").calls.append(past_call(call_id, name, arguments, self._arguments))

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], answered_call=call_id))

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def pack_thought(text: str) -> str:
    """A thought as the opaque value that a client sends back. It is encoded, and neither secret nor signed."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_thought(packed: str) -> str:
    """The thought in such a value. Another server's has none that we can read."""
    if not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        raise ValueError("is not as this server gave it") from None
