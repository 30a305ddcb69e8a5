"""From keyword arguments to a request. `decoder.proto` gives each option's default and range."""

import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from foredraft.client.errors import InvalidRequestError
from foredraft.protos import decoder_pb2 as pb

Messages = Sequence[Mapping[str, Any]]  # {"role": ..., "content": ...}, with ChatMessage's other fields if needed.
Input = str | Sequence[int] | Messages  # A plain prompt, token ids, or a chat.


class Options(TypedDict, total=False):
    """The options of `generate` and `stream`. None leaves one unset."""

    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None

    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None

    mode: Literal["auto", "off", "serial", "pipelined"] | None
    max_draft_tokens: int | None
    prediction: str | None
    rule: Literal["exact", "rejection", "top_k", "margin"] | None
    k: int | None  # Of the top_k rule.
    delta: float | None  # Of the margin rule.

    json_schema: str | Mapping[str, Any] | None
    regex: str | None

    tools: Sequence[Mapping[str, Any]] | None  # {"name": ..., "description": ..., "parameters": a JSON Schema}
    tool_choice: Literal["auto", "required", "none"] | None
    tool_name: str | None
    parallel_tool_calls: bool | None
    stream_tool_calls: bool | None

    separate_reasoning: bool | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    thinking_token_budget: int | None

    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    date: datetime.date | str | None

    echo: bool | None
    more_prompts: Sequence[str | Sequence[int]] | None
    logprobs: int | None
    n: int | None
    model: str | None
    cache_salt: str | None
    receipt: bool | None
    expected_fingerprint: str | None

    session_id: str | None  # Calls with the same one go to the replica that has their prefix. Printable ASCII.


_MODES = {"auto": pb.MODE_UNSPECIFIED, "off": pb.MODE_OFF, "serial": pb.MODE_SERIAL, "pipelined": pb.MODE_PIPELINED}
_CHAT_OPTIONS = set(pb.Chat.DESCRIPTOR.fields_by_name) - {"messages"}
_AS_TEXT: dict[str, Callable[[Any], str]] = {"chat_template_kwargs": json.dumps, "date": str}
_RULE_PARAMETERS = {"exact": set(), "rejection": set(), "top_k": {"k"}, "margin": {"delta"}}


def generate_request(input: Input, options: Options) -> pb.GenerateRequest:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given.pop("session_id", None)  # It travels as metadata, where Serve's router can see it.
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if "json_schema" in given:
        if "regex" in given:
            raise InvalidRequestError("give json_schema or regex, not both")
        given["json_schema"] = _json_text(given["json_schema"])

    request = pb.GenerateRequest(speculation=_speculation(given))
    _set_input(request, input, given)
    for prompt in given.pop("more_prompts", ()):
        _set(request, "more_prompts", [{"prompt": prompt} if isinstance(prompt, str) else {"tokens": {"ids": prompt}}])
    for name, value in given.items():
        parts = (request.sampling, request.stopping, request.speculation, request.constraint, request)
        _set(next(part for part in parts if name in part.DESCRIPTOR.fields_by_name), name, value)
    return request


def tokenize_request(input: str | Messages, options: Mapping[str, Any]) -> pb.TokenizeRequest:
    if unknown := options.keys() - _CHAT_OPTIONS:
        raise TypeError(f"unknown option {min(unknown)!r}")
    request = pb.TokenizeRequest()
    _set_input(request, input, {name: value for name, value in options.items() if value is not None})
    return request


def _set_input(request: pb.GenerateRequest | pb.TokenizeRequest, input: Input, given: dict[str, Any]) -> None:
    """Takes the options of a chat out of `given`."""
    if isinstance(input, str):
        _set(request, "prompt", input)
    elif all(isinstance(message, Mapping) for message in input):
        _set(request, "chat", {"messages": [dict(message) for message in input]})  # type: ignore[arg-type]
    else:
        _set(request, "tokens", {"ids": input})
    options = {name: given.pop(name) for name in sorted(_CHAT_OPTIONS & given.keys())}
    options["tools"] = [
        {**tool, "parameters": _json_text(tool.get("parameters", ""))} for tool in options.get("tools", ())
    ]
    for name, value in options.items():
        if value == []:
            continue
        if not request.HasField("chat"):
            raise InvalidRequestError(f"{name} {'need' if name == 'tools' else 'needs'} a chat as the input")
        _set(request.chat, name, _AS_TEXT[name](value) if name in _AS_TEXT else value)


def _speculation(given: dict[str, Any]) -> pb.Speculation:
    """Takes the mode, the rule and the rule's parameter out of `given`."""
    mode, rule = given.pop("mode", "auto"), given.pop("rule", "exact")
    parameters = {name: given.pop(name) for name in ("k", "delta") if name in given}
    if mode not in _MODES:
        raise InvalidRequestError(f"mode must be one of {', '.join(_MODES)}")
    if rule not in _RULE_PARAMETERS:
        raise InvalidRequestError(f"rule must be one of {', '.join(_RULE_PARAMETERS)}")
    if stray := parameters.keys() - _RULE_PARAMETERS[rule]:
        raise InvalidRequestError(f"the {rule} rule takes no {min(stray)}")
    if missing := _RULE_PARAMETERS[rule] - parameters.keys():
        raise InvalidRequestError(f"the {rule} rule needs {min(missing)}")
    speculation = pb.Speculation(mode=_MODES[mode])
    _set(speculation, rule, parameters)
    return speculation


def _set(message: Any, name: str, value: object) -> None:
    """Sets one field, and names it if the value does not fit, which protobuf's own errors do not."""
    try:
        message.MergeFrom(type(message)(**{name: value}))
    except UnicodeError:
        raise InvalidRequestError(f"{name} is not valid Unicode") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"{name}: {error}") from None


def _json_text(value: str | Mapping[str, Any]) -> str:
    return value if isinstance(value, str) else json.dumps(value)
