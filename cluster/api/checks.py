"""The checks of a query that need nothing tokenised or compiled. Each raises `InvalidRequestError` or passes."""

from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from foredraft.cluster import limits
from foredraft.cluster.api.chat import EFFORTS, Chat
from foredraft.cluster.api.query import JsonSchema, Query, Regex
from foredraft.cluster.config import NO_DRAFTER, Config
from foredraft.decoding.errors import FieldError, InvalidRequestError, StartupError
from foredraft.decoding.option import Range
from foredraft.decoding.request import (
    BIAS_RANGE,
    MAX_DRAFT_TOKENS,
    SAMPLING_OPTIONS,
    Guarantee,
    Margin,
    Mode,
    Rule,
    Speculation,
    TopK,
)
from foredraft.text.json_values import levels

_ROLES = ("system", "developer", "user", "assistant", "tool")


class UnknownModelError(InvalidRequestError):
    """The call names a model that this server does not serve."""


def check_options(query: Query, config: Config, vocab_size: int) -> None:
    """Check everything in the query but its input, what it resumes, and whether its constraint compiles."""
    check_model(query.model, config)
    _check_range("n", query.n, Range(1, config.max_choices))
    _check_range("logprobs", query.logprobs, Range(0, min(limits.MAX_LOGPROBS, vocab_size)))
    check_count("cache_salt", len(query.cache_salt), "characters", limits.MAX_CACHE_SALT_CHARS)
    check_unicode("cache_salt", query.cache_salt)
    _check_sampling(query.sampling)
    _check_logit_bias(query.logit_bias, vocab_size)
    _check_stopping(query, vocab_size)
    _check_speculation(query.speculation, config, vocab_size)
    _check_prediction(query)
    _check_drafts_exist(query, config)
    match query.constraint:
        case JsonSchema(text):
            check_unicode("json_schema", text)
        case Regex(pattern):
            check_unicode("regex", pattern)


def check_defaults(target: str, defaults: Mapping[str, Any]) -> None:
    """Hold a model's own sampling settings to a caller's ranges. A fault there ends the start."""
    try:
        _check_sampling(defaults)
    except InvalidRequestError as error:
        raise StartupError(f"in the generation_config.json of {target!r}, {error}") from None


def check_model(name: str | None, config: Config) -> None:
    """A call may name the target in full, by its last part, by its served name, or not at all."""
    if name and name not in (config.model_name, config.target, PurePath(config.target).name):
        raise UnknownModelError(f"model {name[:100]!r} is not served here; this server has {config.model_name!r}")


def check_text_input(given: str | Chat) -> int:
    """Check a prompt or a chat, and return its size in characters."""
    if isinstance(given, Chat):
        return _check_chat(given)
    check_count("the prompt", len(given), "characters", limits.MAX_PROMPT_CHARS)
    check_unicode("the prompt", given)
    return len(given)


def check_chat_counts(messages: int, tools: int, calls: int) -> None:
    check_count("the chat", messages, "messages", limits.MAX_CHAT_MESSAGES)
    check_count("the chat", tools, "tools", limits.MAX_TOOLS)
    check_count("the chat", calls, "tool calls", limits.MAX_TOOL_CALLS)


def check_count(name: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise InvalidRequestError(f"{name} has {count} {unit}; the limit is {limit}")


def check_token_ids(name: str, tokens: Collection[int], vocab_size: int) -> None:
    if not tokens:
        return
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise InvalidRequestError(f"{name} has the token id {token}; ids run from 0 to {vocab_size - 1}")


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{name} is not valid Unicode: it has a lone surrogate") from None


def check_rule(rule: Rule, vocab_size: int) -> None:
    match rule:
        case TopK(k):
            _check_range("k of the top_k rule", k, Range(1, min(limits.MAX_RULE_K, vocab_size)))
        case Margin(delta):
            _check_range("delta of the margin rule", delta, Range(0))


def _check_chat(chat: Chat) -> int:
    """Check a chat, and return its size in characters."""
    if not chat.messages:
        raise InvalidRequestError("the chat has no messages")
    calls = sum(len(message.get("tool_calls", ())) for message in chat.messages)
    check_chat_counts(len(chat.messages), len(chat.tools), calls)
    for index, message in enumerate(chat.messages):
        # Templates paste a role into their own markup, or drop a message whose role they do not know.
        if message.get("role") not in _ROLES:
            raise InvalidRequestError(f"the role of message {index} must be one of {', '.join(_ROLES)}")
    _check_tool_choice(chat)
    _check_chat_options(chat)
    size = values = 0
    for depth, level in enumerate(
        levels([*chat.messages, *(tool.definition for tool in chat.tools), dict(chat.template_kwargs)])
    ):
        values += sum(len(value) for value in level if isinstance(value, dict | list))
        check_count("the chat", values, "JSON values or more", limits.MAX_JSON_VALUES)
        size += _level_size(level, depth)
    check_count("the chat", size, "characters", limits.MAX_PROMPT_CHARS)
    return size


def _check_tool_choice(chat: Chat) -> None:
    choice, names = chat.tool_choice, {tool.name for tool in chat.tools}
    if choice is None or choice.mode == "none":
        return
    if choice.mode == "required" and not names:
        raise FieldError("tool_choice", "asks for a call, but there are no tools")
    if choice.name is not None and choice.name not in names:
        raise FieldError("tool_choice", "names a function that is not among the tools")
    if len(names) < len(chat.tools):
        raise FieldError("tools", "two of them have the same name")
    if any(tool.parameters.get("type", "object") != "object" for tool in chat.tools):
        raise FieldError("tools", "parameters must be a schema of the type 'object'")


def _check_chat_options(chat: Chat) -> None:
    if chat.reasoning.effort not in (None, *EFFORTS):
        raise InvalidRequestError(f"the reasoning effort must be one of {', '.join(EFFORTS)}")
    _check_range("the budget of thinking tokens", chat.reasoning.budget, Range(0))
    if chat.continue_final_message and chat.add_generation_prompt:
        raise FieldError("add_generation_prompt", "would begin a new turn, but continue_final_message is true")


def _level_size(level: list[Any], depth: int) -> int:
    """What the keys and values at one depth of a chat cost a template, in characters. A message's own are at 1."""
    text = "".join([value for value in level if isinstance(value, str)])
    check_unicode("the chat", text)
    # Writing a number takes far longer than copying its digits would, so it counts as many characters as it has bits.
    bits = sum(value.bit_length() for value in level if isinstance(value, int))
    bits += 64 * sum(isinstance(value, float) for value in level)
    indentation = max(depth - 1, 0) * len(level)
    return len(text) + bits + indentation


def _check_sampling(given: Mapping[str, float]) -> None:
    for name, option in SAMPLING_OPTIONS.items():
        _check_range(name, given.get(name), option.range)


def _check_logit_bias(biases: Mapping[int, float], vocab_size: int) -> None:
    check_count("logit_bias", len(biases), "entries", limits.MAX_BIASED_TOKENS)
    check_token_ids("logit_bias", biases, vocab_size)
    for token, bias in biases.items():
        _check_range(f"logit_bias of token {token}", bias, BIAS_RANGE)


def _check_stopping(query: Query, vocab_size: int) -> None:
    _check_range("max_tokens", query.max_tokens, Range(0 if query.echo else 1))
    _check_range("min_tokens", query.min_tokens, Range(0))
    if query.max_tokens is not None and query.min_tokens > query.max_tokens:
        raise InvalidRequestError(f"min_tokens ({query.min_tokens}) is above max_tokens ({query.max_tokens})")
    check_count("stop", len(query.stop), "strings", limits.MAX_STOP_STRINGS)
    for stop in query.stop:
        if not stop:
            raise InvalidRequestError("a stop string is empty")
        check_count("a stop string", len(stop), "characters", limits.MAX_STOP_CHARS)
        check_unicode("a stop string", stop)
    check_count("stop_token_ids", len(query.stop_token_ids), "ids", limits.MAX_STOP_TOKEN_IDS)
    check_token_ids("stop_token_ids", query.stop_token_ids, vocab_size)


def _check_speculation(speculation: Speculation, config: Config, vocab_size: int) -> None:
    _check_range("max_draft_tokens", speculation.max_draft_tokens, Range(1, MAX_DRAFT_TOKENS))
    check_rule(speculation.rule, vocab_size)
    if not config.allow_lossy and speculation.guarantee(invariant=True) is Guarantee.APPROXIMATE:
        raise InvalidRequestError("this server forbids the lossy rules, top_k and margin")


def _check_prediction(query: Query) -> None:
    check_count("prediction", len(query.prediction), "characters", limits.MAX_PREDICTION_CHARS)
    check_unicode("prediction", query.prediction)
    if query.prediction and query.speculation.needs_proposals:
        raise InvalidRequestError("prediction needs the exact rule: under another it would change the text")


def _check_drafts_exist(query: Query, config: Config) -> None:
    """Refuse an option that would be ignored because nothing drafts."""
    speculation = query.speculation
    if option := _option_that_needs_drafts(query):
        if speculation.mode is Mode.OFF:
            raise InvalidRequestError(f"{option} needs drafts, but the speculation mode is off")
        if config.drafter == NO_DRAFTER:
            raise InvalidRequestError(f"{option} needs drafts, but this server has no drafter")
    if speculation.needs_proposals and not config.draft_model:
        raise InvalidRequestError("a rule other than exact needs a draft model, but this server has only ngram lookup")


def _option_that_needs_drafts(query: Query) -> str | None:
    speculation = query.speculation
    if query.prediction:
        return "prediction"
    if speculation.mode in (Mode.SERIAL, Mode.PIPELINED):
        return f"the {speculation.mode.value} mode"
    if speculation.needs_proposals:
        return "a rule other than exact"
    return None if speculation.max_draft_tokens is None else "max_draft_tokens"


def _check_range(name: str, value: float | None, allowed: Range) -> None:
    if value is not None and value not in allowed:
        raise InvalidRequestError(f"{name} must be {allowed}, not {value}")
