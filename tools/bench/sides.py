"""What is compared: NAME=ADDRESS[,option=value...]."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from foredraft.cluster.addresses import TLS_PREFIX, split_address
from foredraft.decoding.request import Mode
from foredraft.tools.endpoints import base_url
from foredraft.tools.usage import UsageError

_MODES = tuple(mode.value for mode in Mode)
_SET_BY_THE_BENCHMARK = {
    *("prompt", "messages", "n", "stream", "stream_options"),
    *("temperature", "seed", "top_p", "max_tokens", "max_completion_tokens", "ignore_eos"),
}


@dataclass(frozen=True)
class GrpcSide:
    name: str
    address: str
    mode: str = "auto"
    max_draft_tokens: int | None = None
    sends_predictions: bool = True


@dataclass(frozen=True)
class HttpSide:
    name: str
    url: str  # What comes before /chat/completions.
    body: dict[str, Any] = field(default_factory=dict)
    api_key_env: str | None = None
    fresh_salts: bool = False
    sends_predictions: bool = True


Side = GrpcSide | HttpSide


def default_sides(address: str) -> list[Side]:
    return [GrpcSide("off", address, mode="off", sends_predictions=False), GrpcSide("speculative", address)]


def parse_side(text: str) -> Side:
    head, *pairs = re.split(r",\s*(?=[\w.]+=)", text)  # A JSON value may hold commas of its own.
    name, _, address = (part.strip() for part in head.partition("="))
    if not (name and address) or "," in address:
        raise UsageError("--side must be NAME=ADDRESS[,option=value...], such as off=127.0.0.1:9000,mode=off")
    try:
        options = _parse_options(pairs)
        predicts = options.pop("prediction", True)
        if not isinstance(predicts, bool):
            raise ValueError("prediction must be true or false")
        make_side = _http_side if "://" in address.removeprefix(TLS_PREFIX) else _grpc_side
        return make_side(name, address, options, predicts)
    except (ValueError, UsageError) as error:
        raise UsageError(f"side {name}: {error}") from None


def _grpc_side(name: str, address: str, options: dict[str, Any], predicts: bool) -> Side:
    if not split_address(address.removeprefix(TLS_PREFIX)):
        raise ValueError(f"{address!r} is neither HOST:PORT nor an http(s) URL")
    mode, window = options.pop("mode", "auto"), options.pop("max_draft_tokens", None)
    if options:
        raise ValueError(f"a gRPC side takes mode, max_draft_tokens and prediction, not {min(options)}")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}")
    if window is not None and not (type(window) is int and window > 0):
        raise ValueError("max_draft_tokens must be a whole number above 0")
    return GrpcSide(name, address, mode, window, sends_predictions=predicts and mode != "off")


def _http_side(name: str, address: str, body: dict[str, Any], predicts: bool) -> Side:
    url = base_url(address, "its address", "api_key_env")
    if "api_key" in body:
        raise ValueError("it is saved, so it holds no key; name a key's variable with api_key_env=NAME")
    if taken := body.keys() & _SET_BY_THE_BENCHMARK:
        raise ValueError(f"{min(taken)} is set by the benchmark, alike for every side")
    if misplaced := body.keys() & {"mode", "max_draft_tokens"}:
        raise ValueError(f"over HTTP, {min(misplaced)} is speculation.{min(misplaced)}")
    salt, api_key_env = body.pop("cache_salt", None), body.pop("api_key_env", None)
    if salt not in (None, "fresh"):
        raise ValueError("cache_salt can only be 'fresh'")
    speculation = body.get("speculation")
    off = isinstance(speculation, dict) and speculation.get("mode") == "off"
    return HttpSide(name, url, body, api_key_env, bool(salt), predicts and not off)


def _parse_options(pairs: list[str]) -> dict[str, Any]:
    """`a.b=1` is {"a": {"b": 1}}."""
    options: dict[str, Any] = {}
    for pair in pairs:
        key, _, text = pair.partition("=")
        *parents, leaf = key.split(".")
        holder = options
        for parent in parents:
            holder = holder.setdefault(parent, {})
            if not isinstance(holder, dict):
                raise ValueError(f"{parent} is given twice")
        if leaf in holder:
            raise ValueError(f"{key} is given twice")
        holder[leaf] = _parse_value(key, text.strip())
    return options


def _parse_value(key: str, text: str) -> Any:
    if key not in ("model", "api_key_env"):  # These are names, even if they look like numbers.
        try:
            return json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except ValueError:
            pass
    if not text or "," in text or text[0] in '[{"':
        raise ValueError(f"the value of {key} must be JSON or a plain word")
    return text
