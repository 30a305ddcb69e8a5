"""The parts that a reply is read into, in the order in which the model writes them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Thought:
    """More of the model's reasoning. It is never empty."""

    text: str


@dataclass(frozen=True)
class Content:
    """More of the answer. It is never empty."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """A tool call begins. Only its `Arguments` come between this and its `CallEnd`."""

    index: int  # Among the calls of the reply.
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """More of a call's arguments. Together they spell a JSON object, if the call is complete."""

    index: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    index: int
    complete: bool  # False if a streamed call was cut short, or turned out to be malformed.


Part = Thought | Content | CallStart | Arguments | CallEnd


def joined(parts: Iterable[Part]) -> tuple[Part, ...]:
    """The same parts, with each run of one kind of text as one."""
    runs: list[Part] = []
    for part in parts:
        last = runs[-1] if runs else None
        if isinstance(part, Thought | Content | Arguments) and isinstance(last, type(part)):
            runs[-1] = replace(part, text=last.text + part.text)
        else:
            runs.append(part)
    return tuple(runs)


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""
    complete: bool = False


@dataclass
class Message:
    """The parts of a whole reply, put together."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Message":
        message = cls()
        for part in parts:
            match part:
                case Thought(text):
                    message.reasoning += text
                case Content(text):
                    message.content += text
                case CallStart(_, call_id, name):
                    message.calls.append(ToolCall(call_id, name))
                case Arguments(index, text):
                    message.calls[index].arguments += text
                case CallEnd(index, complete):
                    message.calls[index].complete = complete
        return message
