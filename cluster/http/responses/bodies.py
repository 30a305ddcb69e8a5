"""The shape of a request to /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from foredraft.cluster.api.chat import NO_PARAMETERS
from foredraft.cluster.http.agent_options import AgentOptions, ChatOnly
from foredraft.cluster.http.bodies import NO_MEDIA, Items, text_as_list
from foredraft.cluster.http.history import unpack_thought
from foredraft.cluster.http.tolerant import UNSKIPPED, TolerantBody, by_type, refused, skip_hosted

_NOT_STORED = "this server stores no conversations: send the whole history as input"
_NO_LOGPROBS = "this route gives no logprobs; /v1/chat/completions does"

Name = Annotated[str, Field(min_length=1, max_length=128)]


class _CallableTool(TolerantBody):
    metadata_fields = ("defer_loading", "allowed_callers", "output_schema")  # No search is run, so each tool is shown.

    name: Name
    description: str = ""


class FunctionTool(_CallableTool):
    type: Literal["function"]
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False


class PlainInput(TolerantBody):
    type: Literal["text"]


class GrammarInput(TolerantBody):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


InputFormat = Annotated[PlainInput | GrammarInput, by_type({"text": PlainInput, "grammar": GrammarInput})]


class CustomTool(_CallableTool):
    """A tool whose input is free text."""

    type: Literal["custom"]
    format: InputFormat | None = None


class NamespaceTool(TolerantBody):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, by_type({"function": FunctionTool, "custom": CustomTool})]]


AnyTool = FunctionTool | CustomTool | NamespaceTool
_TOOL_TYPES: dict[str, type[TolerantBody]] = {
    "function": FunctionTool,
    "custom": CustomTool,
    "namespace": NamespaceTool,
}
_SKIP_HOSTED = skip_hosted(tuple(_TOOL_TYPES), ("shell", "local_shell", "apply_patch", "computer"))
Tools = Annotated[Items[Annotated[AnyTool, by_type(_TOOL_TYPES), _SKIP_HOSTED]], UNSKIPPED]


class NamedTool(TolerantBody):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(TolerantBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[Annotated[NamedTool, _SKIP_HOSTED]], UNSKIPPED]


class ToolMode(TolerantBody):
    type: Literal["auto", "required", "none"]


ToolChoice = Annotated[
    ToolMode | NamedTool | AllowedTools,
    by_type(
        dict.fromkeys(("auto", "required", "none"), ToolMode)
        | {"function": NamedTool, "custom": NamedTool, "allowed_tools": AllowedTools}
    ),
    BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice),
]


class TextPart(TolerantBody):
    metadata_fields = ("type", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint")

    text: str


class RefusalPart(TolerantBody):
    metadata_fields = ("type",)

    text: str = Field(alias="refusal")


_PART_TYPES = dict.fromkeys(("input_text", "output_text", "text"), TextPart) | {"refusal": RefusalPart}
Parts = Annotated[
    Items[Annotated[TextPart | RefusalPart, by_type(_PART_TYPES, hint=NO_MEDIA)]], text_as_list("input_text")
]


class _Item(TolerantBody):
    metadata_fields: ClassVar[tuple[str, ...]] = ("type", "id", "status", "phase", "caller", "parsed_arguments")


class MessageItem(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(_Item):
    content: Items[TextPart] = Field(default_factory=list)
    packed: Annotated[str, AfterValidator(unpack_thought)] = Field("", alias="encrypted_content")
    summary: Items[TextPart] = Field(default_factory=list)


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    arguments: str


class CustomCallItem(_CallItem):
    input: str


class CallOutputItem(_Item):
    metadata_fields = (*_Item.metadata_fields, "name", "namespace")

    call_id: str
    output: Parts


class AdditionalToolsItem(_Item):
    metadata_fields = (*_Item.metadata_fields, "role")

    tools: Tools


def _not_a_reference(item: Any) -> Any:
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise ValueError(f"an item_reference is not supported: {_NOT_STORED}")
    return item


Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | AdditionalToolsItem,
    by_type(
        {
            "message": MessageItem,
            "reasoning": ReasoningItem,
            "function_call": FunctionCallItem,
            "function_call_output": CallOutputItem,
            "custom_tool_call": CustomCallItem,
            "custom_tool_call_output": CallOutputItem,
            "additional_tools": AdditionalToolsItem,
        },
        default="message",
    ),
    BeforeValidator(_not_a_reference),
]


class PlainFormat(TolerantBody):
    type: Literal["text", "json_object"]


class SchemaFormat(TolerantBody):
    metadata_fields = ("description", "strict")  # A schema is always enforced.

    type: Literal["json_schema"]
    name: str = "response"
    definition: dict[str, Any] = Field(alias="schema")


class TextOptions(TolerantBody):
    format: Annotated[
        PlainFormat | SchemaFormat,
        by_type({"text": PlainFormat, "json_object": PlainFormat, "json_schema": SchemaFormat}),
    ] = PlainFormat(type="text")
    verbosity: Annotated[None, refused("only 'medium' is supported", unless=("medium",))] = None


class ReasoningOptions(TolerantBody):
    metadata_fields = ("summary", "generate_summary")  # The thought itself is given, and never a summary.

    effort: str | None = None
    context: Annotated[None, refused("the chat template decides which thoughts stay", unless=("auto",))] = None
    mode: Annotated[None, refused("only 'standard' is supported", unless=("standard",))] = None


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _no_logprobs(include: list[str]) -> list[str]:
    if "message.output_text.logprobs" in include:
        raise ValueError(_NO_LOGPROBS)
    return include


class ResponsesBody(AgentOptions):
    metadata_fields = (
        "client_metadata",
        "max_tool_calls",  # It counts only those of hosted tools.
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",  # The response says that it was not stored.
        "stream_options",
        "user",
    )

    # These come first, since only the first fault is told, and a call that has one of them may lack the input.
    previous_response_id: Annotated[None, refused(_NOT_STORED)] = None
    conversation: Annotated[None, refused(_NOT_STORED)] = None
    prompt: Annotated[None, refused("this server stores no prompts: send instructions")] = None
    background: Annotated[None, refused("this server stores no responses to fetch later", unless=(False,))] = None
    context_management: Annotated[None, refused("this server never shortens the input", unless=([],))] = None
    truncation: Annotated[None, refused("this server never shortens the input", unless=("disabled",))] = None
    moderation: Annotated[None, refused("this server has no moderation model")] = None
    top_logprobs: Annotated[None, refused(_NO_LOGPROBS, unless=(0,))] = None
    max_tokens: ChatOnly = None
    messages: ChatOnly = None

    input: Annotated[Items[Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoice = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[Items[str], AfterValidator(_no_logprobs)] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
