"""The shape of request bodies. Values are checked in the service, for both fronts alike, and only lengths here."""

import datetime
from codecs import BOM_UTF8
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator

from foredraft.cluster import limits
from foredraft.cluster.api.chat import NO_PARAMETERS
from foredraft.cluster.api.json_reader import JsonReader
from foredraft.decoding.errors import FieldError, InvalidRequestError
from foredraft.decoding.request import SAMPLING_OPTIONS

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # A long list of wrong items costs one error, not one each.

_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")  # Every prefix is cached, with them or without.
_UNSET = (-1,)  # How other servers spell "no value" for a number.


class Body(BaseModel):
    """A JSON object of a request. A null is the same as no value.

    Any other field that we do not act on is refused, but for the two kinds below.
    """

    model_config = ConfigDict(strict=True, extra="forbid")

    metadata_fields: ClassVar[tuple[str, ...]] = ()  # They do not affect the reply.
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {}  # Unsupported, but these values ask for nothing.
    has_token_ids: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.metadata_fields and value not in cls.no_op_values.get(name, ())
        }
        # Pydantic would make an error of each unknown field, and only the first is reported.
        known = _field_names(cls)
        for name in [name for name in kept if name not in known][1:]:
            del kept[name]
        return kept

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Read a body, or raise `InvalidRequestError` with its first fault."""
        try:
            fields = JsonReader("the body", has_token_ids=cls.has_token_ids).read(raw.removeprefix(BOM_UTF8))
        except ValueError as error:
            raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InvalidRequestError("the body must be a JSON object")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _first_fault(error) from None


@cache
def _field_names(kind: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


def _at_most(limit: int, unit: str) -> BeforeValidator:
    """Refuse a list or an object that is too long, before anything in it is looked at."""

    def check(value: Any) -> Any:
        if isinstance(value, list | dict) and len(value) > limit:
            raise ValueError(f"has {len(value)} {unit}; the limit is {limit}")
        return value

    return BeforeValidator(check)


def _first_fault(error: ValidationError) -> FieldError:
    fault = error.errors(include_url=False, include_input=False)[0]
    field = ".".join(str(step) if str(step).isprintable() else repr(step) for step in fault["loc"])
    reasons = {"extra_forbidden": "unknown or unsupported field", "model_type": "Input should be an object"}
    return FieldError(field[:200], reasons.get(fault["type"], fault["msg"].removeprefix("Value error, ")))


def _only_text(kind: Any) -> Any:
    if isinstance(kind, str) and kind != "text":
        raise ValueError(f"{kind[:40]!r} is not supported: only text is read, also by a model that could see or hear")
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


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Body):
    metadata_fields = ("annotations", "parsed", "provider_specific_fields", *_CACHE_HINTS)
    no_op_values: ClassVar = {"type": ("text", "message"), "thinking_blocks": ([],), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[TextPart], BeforeValidator(_as_parts)] | None = None
    name: str | None = None
    tool_calls: Items[PastToolCall] = []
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


class SpeculationOptions(Body):
    mode: Literal["auto", "off", "serial", "pipelined"] = "auto"
    max_draft_tokens: int | None = None
    rule: Literal["exact", "rejection", "top_k", "margin"] = "exact"
    k: int | None = None
    delta: float | None = None
    prediction: str = ""


class Prediction(Body):
    type: Literal["content"]
    content: Annotated[Items[TextPart], BeforeValidator(_as_parts)]


class StreamOptions(Body):
    no_op_values: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _as_date(date: Any) -> Any:
    try:
        return datetime.date.fromisoformat(date)
    except (TypeError, ValueError):
        raise ValueError("Input should be a date such as 2031-05-17") from None


if TYPE_CHECKING:  # A type checker cannot follow a base class that is made at run time.
    SamplingFields = BaseModel
else:
    SamplingFields = create_model(
        "SamplingFields", **{name: (option.type | None, None) for name, option in SAMPLING_OPTIONS.items()}
    )


class GenerationBody(Body, SamplingFields):
    """What the two endpoints share. It inherits a field for each sampling option."""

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

    model: str | None = None
    n: int | None = None
    logit_bias: Annotated[dict[str, float], _at_most(limits.MAX_BIASED_TOKENS, "entries")] = {}
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: Annotated[Items[str], BeforeValidator(_as_list)] = []
    stop_token_ids: Items[int] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    speculation: SpeculationOptions = SpeculationOptions()
    prediction: Prediction | None = None
    cache_salt: str = ""
    receipt: bool = False
    expected_fingerprint: str = ""
    stream: bool = False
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
    tools: Annotated[Items[Tool], _at_most(limits.MAX_TOOLS, "tools")] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(type="auto")
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    date: Annotated[datetime.date, BeforeValidator(_as_date)] | None = None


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


class TokenizeBody(ChatFields):
    """A prompt, or else a chat."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages = []
    add_special_tokens: bool | None = None  # None is true for a prompt. A chat has those of its template.
    return_token_strs: bool = False


class DetokenizeBody(Body):
    has_token_ids = True

    model: str | None = None
    tokens: Items[int]
