"""From keyword arguments to a request. `decoder.proto` gives each option's default and range."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from foredraft.client.errors import InvalidRequestError
from foredraft.protos import decoder_pb2 as pb

Messages = Sequence[Mapping[str, Any]]  # {"role": ..., "content": ...}, with ChatMessage's other fields if needed.
Input = str | Sequence[int] | Messages  # A plain prompt, token ids, or a chat.


class Options(TypedDict, total=False):
    """None leaves an option unset."""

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
    logprobs: int | None
    n: int | None
    model: str | None
    cache_salt: str | None
    receipt: bool | None

    session_id: str | None  # Calls with the same one go to the replica that has their prefix. Printable ASCII.


_MODES = {"auto": pb.MODE_UNSPECIFIED, "off": pb.MODE_OFF, "serial": pb.MODE_SERIAL, "pipelined": pb.MODE_PIPELINED}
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
    _set_input(request, input, given.pop("tools", ()))
    for name, value in given.items():
        parts = (request.sampling, request.stopping, request.speculation, request.constraint, request)
        _set(next(part for part in parts if name in part.DESCRIPTOR.fields_by_name), name, value)
    return request


def tokenize_request(input: str | Messages, tools: Iterable[Mapping[str, Any]]) -> pb.TokenizeRequest:
    request = pb.TokenizeRequest()
    _set_input(request, input, tools)
    return request


def _set_input(
    request: pb.GenerateRequest | pb.TokenizeRequest, input: Input, tools: Iterable[Mapping[str, Any]]
) -> None:
    if isinstance(input, str):
        _set(request, "prompt", input)
    elif all(isinstance(message, Mapping) for message in input):
        _set(request, "chat", {"messages": [dict(message) for message in input]})  # type: ignore[arg-type]
    else:
        _set(request, "tokens", {"ids": input})
    for tool in tools:
        if not request.HasField("chat"):
            raise InvalidRequestError("tools need a chat as the input")
        _set(request.chat, "tools", [{**tool, "parameters": _json_text(tool.get("parameters", ""))}])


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
    """One field at a time, because protobuf's own errors do not say which field did not fit."""
    try:
        message.MergeFrom(type(message)(**{name: value}))
    except UnicodeError:
        raise InvalidRequestError(f"{name} is not valid Unicode") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"{name}: {error}") from None


def _json_text(value: str | Mapping[str, Any]) -> str:
    return value if isinstance(value, str) else json.dumps(value)
