"""What `tools` and `tool_choice` mean for one call."""

from dataclasses import dataclass
from typing import Any

from foredraft.cluster.http.bodies import ChatBody, FieldError
from foredraft.text.tokenizer import Tokenizer
from foredraft.text.tool_calls import BARE, ToolSyntax, call_schema


@dataclass(frozen=True)
class ToolUse:
    definitions: list[dict[str, Any]]  # For the chat template.
    callable_names: frozenset[str]
    syntax: ToolSyntax  # In which the reply's calls will be.
    call_schema: dict[str, Any] | None  # Forces one call.
    max_calls: int | None  # Any beyond these are dropped from the reply.


def tool_use(body: ChatBody, tokenizer: Tokenizer) -> ToolUse | None:
    """Check the body's tools, and return how they are to be used, or None if the model is to see none."""
    choice = body.tool_choice
    if (choice.function is not None) != (choice.type == "function"):
        raise FieldError("tool_choice.function", "the type 'function' needs it, and no other takes it")
    forced = choice.type in ("required", "function")
    if not body.tools:
        if forced:
            raise FieldError("tool_choice", "asks for a call, but there are no tools")
        return None
    syntax = tokenizer.require_tool_syntax()
    if choice.type == "none":
        return None

    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise FieldError("tools", "two of them have the same name")
    if any(function.parameters.get("type", "object") != "object" for function in functions.values()):
        raise FieldError("tools", "parameters must be a schema of the type 'object'")
    definitions = [tool.model_dump(exclude={"function": {"strict"}}) for tool in body.tools]
    if not forced:
        if any(function.strict for function in functions.values()):
            raise FieldError("tools", "strict is enforced only when tool_choice is 'required' or names a tool")
        max_calls = None if body.parallel_tool_calls else 1
        return ToolUse(definitions, frozenset(functions), syntax, call_schema=None, max_calls=max_calls)

    if choice.function is not None:
        if choice.function.name not in functions:
            raise FieldError("tool_choice", "names a function that is not among the tools")
        functions = {choice.function.name: functions[choice.function.name]}
    schema = call_schema({name: {"type": "object"} | function.parameters for name, function in functions.items()})
    return ToolUse(definitions, frozenset(functions), BARE, schema, max_calls=1)
