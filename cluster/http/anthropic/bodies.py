"""The shape of a request to /v1/messages, or to /v1/messages/count_tokens."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from foredraft.cluster.http.agent_options import AgentOptions
from foredraft.cluster.http.bodies import NO_MEDIA, Items, text_as_list
from foredraft.cluster.http.history import unpack_thought
from foredraft.cluster.http.tolerant import UNSKIPPED, TolerantBody, by_type, refused, skip_hosted


class _Block(TolerantBody):
    metadata_fields: ClassVar[tuple[str, ...]] = ("type", "cache_control", "citations", "caller", "parsed_output")


class Tool(_Block):
    metadata_fields = ("type", "cache_control", "allowed_callers", "eager_input_streaming")

    name: str = Field(min_length=1, max_length=128)
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False  # It is hidden until the conversation refers to it.


OwnTool = Annotated[Tool, by_type({"custom": Tool}, default="custom", hint="give the tool an input_schema and no type")]
_SKIP_HOSTED = skip_hosted(("custom",), ("bash_", "text_editor_", "memory_", "computer_", "browser_"))


class Text(_Block):
    text: str


class Thinking(_Block):
    thinking: str = ""
    packed: Annotated[str, AfterValidator(unpack_thought)] = Field("", alias="signature")


class RedactedThinking(_Block):
    """A thought that only Anthropic can read."""

    metadata_fields = ("type", "data")


class ToolUse(_Block):
    id: str
    name: str
    input: dict[str, Any]


class ToolReference(_Block):
    """What a client's own search for tools has found."""

    tool_name: str


_RESULT_TYPES: dict[str, type[TolerantBody]] = {"text": Text, "tool_reference": ToolReference}


class ToolResult(_Block):
    tool_use_id: str
    content: Annotated[
        Items[Annotated[Text | ToolReference, by_type(_RESULT_TYPES, hint=NO_MEDIA)]], text_as_list("text")
    ] = Field(default_factory=list)
    is_error: bool = False


class DeclaredTool(_Block):
    name: str


class InlineTool(_Block):
    definition: OwnTool


class ToolAddition(_Block):
    tool: Annotated[DeclaredTool | InlineTool, by_type({"tool_reference": DeclaredTool, "tool_definition": InlineTool})]


class ToolRemoval(_Block):
    tool: Annotated[DeclaredTool, by_type({"tool_reference": DeclaredTool})]


Block = Text | Thinking | RedactedThinking | ToolUse | ToolResult | ToolAddition | ToolRemoval
_BLOCKS_OF_ROLE: dict[str, dict[str, type[TolerantBody]]] = {
    "user": {"text": Text, "tool_result": ToolResult},
    "assistant": {"text": Text, "thinking": Thinking, "redacted_thinking": RedactedThinking, "tool_use": ToolUse},
    "system": {"text": Text, "tool_addition": ToolAddition, "tool_removal": ToolRemoval},
}
_BLOCK_TYPES = {name: kind for blocks in _BLOCKS_OF_ROLE.values() for name, kind in blocks.items()}


class OutputFormat(TolerantBody):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class TurnConfig(TolerantBody):
    effort: str | None = None


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: Annotated[None, refused("this server counts no tokens across calls")] = None


class Message(TolerantBody):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[Block, by_type(_BLOCK_TYPES, hint=NO_MEDIA)]], text_as_list("text")] = Field(
        default_factory=list
    )
    # These two are a system message's.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("needs content")
        allowed = _BLOCKS_OF_ROLE[self.role]
        if not all(type(block) in allowed.values() for block in self.content):
            raise ValueError(f"the role {self.role!r} takes only blocks of the types {', '.join(allowed)}")
        return self


class ToolChoice(TolerantBody):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.name is not None) != (self.type == "tool"):
            raise ValueError("the type 'tool' needs a name, and no other takes one")
        return self


class ThinkingConfig(TolerantBody):
    metadata_fields = ("block_binding",)  # Signatures are not checked.

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str = "summarized"  # Any but "omitted" shows the thought whole.


class KeptTurns(TolerantBody):
    type: Literal["all", "thinking_turns"]
    value: int = Field(default=1, ge=1)


class ClearThinking(_Block):
    keep: Annotated[KeptTurns, BeforeValidator(lambda keep: {"type": keep} if keep == "all" else keep)] = KeptTurns(
        type="thinking_turns"
    )


class ContextManagement(TolerantBody):
    edits: Items[Annotated[ClearThinking, by_type({"clear_thinking_20251015": ClearThinking})]] = Field(
        default_factory=list
    )


class CountTokensBody(AgentOptions):
    metadata_fields = ("cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed")

    container: Annotated[None, refused("this server runs no code")] = None
    mcp_servers: Annotated[None, refused("this server connects to no other", unless=([],))] = None
    compaction: Annotated[None, refused("this server never shortens a conversation")] = None
    thread: Annotated[None, refused("this server stores no conversations: send the whole history")] = None

    messages: Items[Message]
    system: Annotated[Items[Annotated[Text, by_type({"text": Text})]], text_as_list("text")] = Field(
        default_factory=list
    )
    tools: Annotated[Items[Annotated[OwnTool, _SKIP_HOSTED]], UNSKIPPED] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.
    context_management: ContextManagement = ContextManagement()

    @model_validator(mode="before")
    @classmethod
    def _show_what_a_hosted_search_would_find(cls, fields: Any) -> Any:
        """That search is never run, so the tools that wait for it would stay hidden for ever."""
        tools = fields.get("tools") if isinstance(fields, dict) else None
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            return fields
        if any(str(tool.get("type")).startswith("tool_search_tool") for tool in tools):
            return fields | {"tools": [tool | {"defer_loading": False} for tool in tools]}
        return fields


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)
    stop_sequences: Items[str] = Field(default_factory=list)
