"""The shape of request bodies. Values are checked in the service, for both fronts alike, and only lengths here."""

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
    type: Annotated[Literal["text"], BeforeValidator(_only_text)]
    text: str


class CalledFunction(Body):
    metadata_fields = ("parsed_arguments",)  # Added by the `openai` package to messages that it hands back.

    name: str
    arguments: str


class PastToolCall(Body):
    metadata_fields = ("index",)

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Body):
    metadata_fields = ("annotations", "parsed")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[TextPart], BeforeValidator(_as_parts)] | None = None
    name: str | None = None
    tool_calls: Items[PastToolCall] = []
    tool_call_id: str | None = None


class Function(Body):
    name: str = Field(min_length=1, max_length=128)
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False


class Tool(Body):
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


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


if TYPE_CHECKING:  # A type checker cannot follow a base class that is made at run time.
    SamplingFields = BaseModel
else:
    SamplingFields = create_model(
        "SamplingFields", **{name: (option.type | None, None) for name, option in SAMPLING_OPTIONS.items()}
    )


class GenerationBody(Body, SamplingFields):
    """What the two endpoints share. It inherits a field for each sampling option."""

    metadata_fields = ("user", "metadata", "safety_identifier", "prompt_cache_key")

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


class ChatBody(GenerationBody):
    no_op_values: ClassVar = {
        "store": (False,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none",),
    }

    messages: Annotated[Items[Message], BeforeValidator(_few_calls), _at_most(limits.MAX_CHAT_MESSAGES, "messages")]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Annotated[Items[Tool], _at_most(limits.MAX_TOOLS, "tools")] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True


def _one_prompt(prompt: Any) -> Any:
    """A string or a list of token ids, which may come as a batch of one."""
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if is_batch:
        if len(prompt) > 1:
            raise ValueError("a batch of prompts is not supported; send one request for each")
        prompt = prompt[0]
    is_token_ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}  # A bool would pass `isinstance`.
    if isinstance(prompt, str) or is_token_ids:
        return prompt
    raise ValueError("Input should be a string or a list of token ids")


class CompletionBody(GenerationBody):
    no_op_values: ClassVar = {"echo": (False,), "suffix": ("",), "best_of": (1,)}
    has_token_ids = True

    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    logprobs: int | None = None
