"""A chat as its caller gave it: the messages, and what is asked of the tools, the thought and the template."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from foredraft.cluster.api.json_reader import JsonReader

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}  # For a tool that gives none.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=NO_PARAMETERS.copy)  # A JSON Schema.
    strict: bool = False  # A grammar holds its arguments to `parameters`, even if the model chose to call it.

    @property
    def definition(self) -> dict[str, Any]:
        """The tool in the shape that chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolChoice:
    """Whether the reply may call a tool, must call one, or is shown none."""

    mode: Literal["auto", "required", "none"] = "auto"
    name: str | None = None  # The one tool that a required call may be of.


@dataclass(frozen=True)
class Reasoning:
    separate: bool | None = None  # Whether the thought comes apart from the content. None leaves it to the server.
    effort: str | None = None  # One of `EFFORTS`. None leaves it to the template.
    budget: int | None = None  # The most tokens of thought.


@dataclass(frozen=True)
class Chat:
    """A conversation, and what is asked of its reply.

    A message has a "role", a string as its "content", and perhaps a "name". An assistant's may have
    "reasoning_content", and "tool_calls" made by `past_call`. A tool's has a "tool_call_id".
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Tool] = ()
    # None is "auto", except that a constraint then holds the whole reply and leaves no room for a call.
    tool_choice: ToolChoice | None = None
    parallel_calls: bool = True  # If false, the reply has one call at most.
    # If true, a call's parts come as it is written. If false they come once it is whole, and a broken one is content.
    stream_calls: bool = False
    reasoning: Reasoning = Reasoning()

    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None  # None is true, unless the final message is continued.
    continue_final_message: bool = False
    date: datetime.date | None = None  # What the template takes for today.


def past_call(call_id: str, name: str, arguments: str | Mapping[str, Any], reader: JsonReader) -> dict[str, Any]:
    """A tool call in the shape that chat templates take, where its arguments are an object.

    A model can write arguments that are no object, and its conversation must go on. It is then shown what it wrote.
    """
    if isinstance(arguments, str):
        parsed = reader.read_object(arguments)
        arguments = {"invalid_json": arguments} if parsed is None else parsed
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
