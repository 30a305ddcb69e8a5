"""Custom tools and namespaces as plain functions, which are all that a chat template knows."""

from collections.abc import Iterator
from dataclasses import dataclass

from foredraft.cluster.api.chat import Tool
from foredraft.cluster.http.responses.bodies import (
    AdditionalToolsItem,
    CustomTool,
    FunctionTool,
    GrammarInput,
    NamespaceTool,
    ResponsesBody,
)

CUSTOM_INPUT = "input"  # The one argument of the function that stands for a custom tool.


@dataclass(frozen=True)
class OfferedTool:
    """A function that the model is shown, and what the caller knows it as."""

    function: Tool
    name: str
    namespace: str | None
    is_custom: bool


def offered_tools(body: ResponsesBody) -> list[OfferedTool]:
    added = [tool for item in body.input if isinstance(item, AdditionalToolsItem) for tool in item.tools]
    offered: list[OfferedTool] = []
    for tool in (*body.tools, *added):
        if isinstance(tool, NamespaceTool):
            offered += _members(tool)
        else:
            offered.append(_offered(tool, None, tool.description))
    return offered


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _members(namespace: NamespaceTool) -> Iterator[OfferedTool]:
    """The tools of a namespace. Its own description can be long, so only the first carries it."""
    for place, tool in enumerate(namespace.tools):
        descriptions = (namespace.description if place == 0 else "", tool.description)
        yield _offered(tool, namespace.name, "\n\n".join(filter(None, descriptions)))


def _offered(tool: FunctionTool | CustomTool, namespace: str | None, description: str) -> OfferedTool:
    name = function_name(tool.name, namespace)
    if isinstance(tool, FunctionTool):
        return OfferedTool(Tool(name, description, tool.parameters, tool.strict), tool.name, namespace, is_custom=False)
    about_input = "The tool's whole input, as plain text."
    if isinstance(tool.format, GrammarInput):
        about_input += f" It must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_INPUT: {"type": "string", "description": about_input}},
        "required": [CUSTOM_INPUT],
        "additionalProperties": False,
    }
    return OfferedTool(Tool(name, description, parameters), tool.name, namespace, is_custom=True)
