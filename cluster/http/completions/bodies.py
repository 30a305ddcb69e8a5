"""The shape of a request to /v1/chat/completions or /v1/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from foredraft.cluster import limits
from foredraft.cluster.api.chat import NO_PARAMETERS
from foredraft.cluster.http.bodies import NO_MEDIA, Body, Day, Items, text_as_list
from foredraft.cluster.http.common_options import CommonOptions

_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")  # Every prefix is cached, with them or without.
_UNSET = (-1,)  # How other servers spell "no value" for a number.


def _at_most(limit: int, unit: str) -> BeforeValidator:
    """Refuse a list or an object that is too long, before anything in it is looked at."""

    def check(value: Any) -> Any:
        if isinstance(value, list | dict) and len(value) > limit:
            raise ValueError(f"has {len(value)} {unit}; the limit is {limit}")
        return value

    return BeforeValidator(check)


def _only_text(kind: Any) -> Any:
    if isinstance(kind, str) and kind != "text":
        raise ValueError(f"{kind[:40]!r} is not supported: {NO_MEDIA}")
    return kind


class TextPart(Body):
    metadata_fields = _CACHE_HINTS

    type: Annotated[Literal["text"], BeforeValidator(_only_text)]
    text: str


class CalledFunction(Body):
    metadata_fields = ("parsed_arguments",)  # Added by the `openai` package to messages that it hands back.

    name: str
    arguments: str


class PastToolCall(Body):
    metadata_fields = ("index", *_CACHE_HINTS)

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    metadata_fields = ("annotations", "parsed", "provider_specific_fields", *_CACHE_HINTS)
    no_op_values: ClassVar = {"type": ("text", "message"), "thinking_blocks": ([],), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[TextPart], text_as_list("text")] | None = None
    name: str | None = None
    tool_calls: Items[PastToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""  # Another name for it.


class Function(Body):
    name: str = Field(min_length=1, max_length=128)
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False


class Tool(Body):
    metadata_fields = _CACHE_HINTS

    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: str


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function"]
    function: FunctionName | None = None


def _as_tool_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class NamedSchema(Body):
    metadata_fields = ("name", "description", "strict")  # A schema is always enforced.

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: NamedSchema | None = None
    regex: str | None = None


class Prediction(Body):
    type: Literal["content"]
    content: Annotated[Items[TextPart], text_as_list("text")]


class StreamOptions(Body):
    no_op_values: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class GenerationBody(CommonOptions):
    """What the two routes share."""

    metadata_fields = (
        *("user", "metadata", "safety_identifier", "request_id", "keep_alive"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "cache_control"),
    )
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {
        "seed": _UNSET,
        "max_tokens": _UNSET,
        "stop": ("", [""]),
        "logit_bias": ([],),
        "priority": (0,),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "best_of": (1,),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "typical_p": (1,),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "return_token_ids": (False,),
    }

    n: int | None = None
    logit_bias: Annotated[dict[str, float], _at_most(limits.MAX_BIASED_TOKENS, "entries")] = Field(default_factory=dict)
    max_tokens: int | None = None
    stop: Annotated[Items[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    stop_token_ids: Items[int] = Field(default_factory=list)
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Prediction | None = None
    stream_options: StreamOptions = StreamOptions()


def _few_calls(messages: Any) -> Any:
    """Refuse messages that have too many tool calls between them, before any of those is looked at."""
    if isinstance(messages, list):
        lists = (message.get("tool_calls") for message in messages if isinstance(message, dict))
        count = sum(len(calls) for calls in lists if isinstance(calls, list))
        if count > limits.MAX_TOOL_CALLS:
            raise ValueError(f"has {count} tool calls; the limit is {limits.MAX_TOOL_CALLS}")
    return messages


Messages = Annotated[Items[Message], BeforeValidator(_few_calls), _at_most(limits.MAX_CHAT_MESSAGES, "messages")]


class ReasoningOptions(Body):
    """OpenRouter's way to give the effort and the budget."""

    no_op_values: ClassVar = {"exclude": (False,)}

    effort: str | None = None
    max_tokens: int | None = None


class ChatFields(Body):
    """What decides a chat's prompt."""

    messages: Messages
    tools: Annotated[Items[Tool], _at_most(limits.MAX_TOOLS, "tools")] = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(type="auto")
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    date: Day | None = None


class ChatBody(GenerationBody, ChatFields):
    no_op_values: ClassVar = GenerationBody.no_op_values | {
        "max_completion_tokens": _UNSET,
        "thinking_token_budget": _UNSET,
        "thinking_budget_tokens": _UNSET,
        "thinking_budget": _UNSET,
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none",),
        "echo": (False,),
        "add_special_tokens": (False,),
        "include_reasoning": (True,),
    }

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    parallel_tool_calls: bool = True
    stream_tool_calls: bool = False
    separate_reasoning: bool | None = None
    thinking_token_budget: int | None = None
    thinking_budget_tokens: int | None = None  # Two more names for it.
    thinking_budget: int | None = None


def _as_prompts(prompt: Any) -> Any:
    """A list of prompts, each a string or a list of token ids. One may come on its own."""
    is_list_of_prompts = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_list_of_prompts else [prompt]
    if len(prompts) > limits.MAX_CHOICES:
        raise ValueError(f"has {len(prompts)} prompts; the limit is {limits.MAX_CHOICES}")
    if all(isinstance(each, str) or _is_token_ids(each) for each in prompts):
        return prompts
    raise ValueError("Input should be a string, a list of token ids, or a list of those")


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}  # A bool would pass `isinstance`.


def _false_as_none(value: Any) -> Any:
    return None if value is False else value


class CompletionBody(GenerationBody):
    no_op_values: ClassVar = GenerationBody.no_op_values | {"suffix": ("",), "add_special_tokens": (True,)}
    has_token_ids = True

    prompts: Annotated[list[str | list[int]], BeforeValidator(_as_prompts)] = Field(alias="prompt")
    logprobs: Annotated[int | None, BeforeValidator(_false_as_none)] = None
    echo: bool = False
