"""Translation between the gRPC messages and the types that both fronts share. `Service` checks the values."""

from collections.abc import Sequence
from typing import Any

from foredraft.cluster import limits
from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.checks import check_count
from foredraft.cluster.api.query import (
    Chunk,
    Echo,
    JsonSchema,
    Logprob,
    Progress,
    Query,
    Regex,
    Resume,
    Summary,
)
from foredraft.cluster.grpc.chats import read_chat, write_parts
from foredraft.cluster.grpc.wire import optional, parse_request
from foredraft.decoding.errors import InvalidRequestError
from foredraft.decoding.output import Finish, Origin
from foredraft.decoding.request import SAMPLING_OPTIONS, Exact, Margin, Mode, Rejection, Rule, Speculation, TopK
from foredraft.protos import decoder_pb2 as pb

_MODES = {
    pb.MODE_UNSPECIFIED: Mode.AUTO,
    pb.MODE_OFF: Mode.OFF,
    pb.MODE_SERIAL: Mode.SERIAL,
    pb.MODE_PIPELINED: Mode.PIPELINED,
}
_ORIGINS = {origin: pb.Origin.Value(f"ORIGIN_{origin.name}") for origin in Origin}
_ORIGINS_BY_NUMBER = {number: origin for origin, number in _ORIGINS.items()}
FINISH_REASONS = {Finish.STOP: pb.FINISH_REASON_STOP, Finish.LENGTH: pb.FINISH_REASON_LENGTH}


def read_query(wire: bytes) -> tuple[pb.GenerateRequest, Query]:
    request = parse_request(pb.GenerateRequest, wire)
    return request, to_query(request)


def to_query(request: pb.GenerateRequest) -> Query:
    sampling, stopping = request.sampling, request.stopping
    return Query(
        input=tuple(request.tokens.ids) if request.HasField("tokens") else _text_or_chat(request),
        model=request.model or None,
        n=optional(request, "n"),
        sampling={name: getattr(sampling, name) for name in SAMPLING_OPTIONS if sampling.HasField(name)},
        logit_bias=dict(sampling.logit_bias),
        max_tokens=optional(stopping, "max_tokens"),
        min_tokens=stopping.min_tokens,
        stop=tuple(stopping.stop),
        stop_token_ids=tuple(stopping.stop_token_ids),
        ignore_eos=stopping.ignore_eos,
        speculation=_speculation(request.speculation),
        prediction=request.speculation.prediction,
        logprobs=optional(request, "logprobs"),
        constraint=_constraint(request.constraint),
        cache_salt=request.cache_salt,
        resume=_resume(request.resume) if request.HasField("resume") else None,
        receipt=request.receipt,
        expected_fingerprint=request.expected_fingerprint,
        echo=request.echo,
        more_prompts=tuple(
            tuple(each.tokens.ids) if each.HasField("tokens") else each.prompt for each in request.more_prompts
        ),
    )


def read_tokenize_input(wire: bytes) -> str | Chat:
    return _text_or_chat(parse_request(pb.TokenizeRequest, wire))


def _text_or_chat(request: pb.GenerateRequest | pb.TokenizeRequest) -> str | Chat:
    if request.HasField("prompt"):
        return request.prompt
    if request.HasField("chat"):
        return read_chat(request.chat)
    choices = ", ".join(field.name for field in request.DESCRIPTOR.oneofs_by_name["input"].fields)
    raise InvalidRequestError(f"the request has no input: set one of {choices}")


def _speculation(speculation: pb.Speculation) -> Speculation:
    if speculation.mode not in _MODES:
        raise InvalidRequestError(f"speculation.mode {speculation.mode} is not a mode that this server knows")
    rule: Rule
    match speculation.WhichOneof("rule"):
        case "rejection":
            rule = Rejection()
        case "top_k":
            rule = TopK(speculation.top_k.k)
        case "margin":
            if not speculation.margin.HasField("delta"):
                raise InvalidRequestError("the margin rule needs delta")
            rule = Margin(speculation.margin.delta)
        case _:
            rule = Exact()
    return Speculation(_MODES[speculation.mode], optional(speculation, "max_draft_tokens"), rule)


def _constraint(constraint: pb.Constraint) -> JsonSchema | Regex | None:
    if constraint.HasField("json_schema"):
        return JsonSchema(constraint.json_schema)
    return Regex(constraint.regex) if constraint.HasField("regex") else None


def _resume(resume: pb.Resume) -> Resume:
    check_count("resume", len(resume.choices), "choices", limits.MAX_CHOICES)
    choices = {
        each.index: Progress(tuple(each.token_ids), read_origins(each.origins), each.finished)
        for each in resume.choices
    }
    if len(choices) < len(resume.choices):
        raise InvalidRequestError("resume lists a choice twice")
    return Resume(resume.fingerprint, resume.request_digest, choices)


def read_origins(numbers: Sequence[int]) -> tuple[Origin, ...]:
    if unknown := set(numbers) - _ORIGINS_BY_NUMBER.keys():
        raise InvalidRequestError(f"{min(unknown)} is not an origin that this server knows")
    return tuple(_ORIGINS_BY_NUMBER[number] for number in numbers)


def write_origins(origins: Sequence[Origin]) -> list[Any]:
    return [_ORIGINS[origin] for origin in origins]


def write_chunk(chunk: Chunk) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        index=chunk.index,
        text=chunk.text,
        token_ids=chunk.token_ids,
        origins=write_origins(chunk.origins),
        logprobs=_logprobs(chunk.logprobs),
        echo=_echo(chunk.echo) if chunk.echo else None,
        **write_parts(chunk.parts),
        **(_ending(chunk.summary) if chunk.summary else {}),
    )


def _echo(echo: Echo) -> pb.Echo:
    return pb.Echo(text=echo.text, token_ids=echo.token_ids, logprobs=_logprobs(echo.logprobs))


def _logprobs(logprobs: Sequence[Logprob]) -> list[pb.Logprob]:
    return [
        pb.Logprob(token_id=each.token_id, piece=each.piece, logprob=each.logprob, top=_logprobs(each.top))
        for each in logprobs
    ]


def _ending(summary: Summary) -> dict[str, Any]:
    """The fields of a choice's last message. `Summary` has each count under its name in the .proto."""
    counts = vars(summary)
    return {
        "finish_reason": FINISH_REASONS[summary.finish],
        "guarantee": summary.guarantee.name,
        "usage": {name: counts[name] for name in pb.Usage.DESCRIPTOR.fields_by_name},
        "speculation": {name: counts[name] for name in pb.SpeculationStats.DESCRIPTOR.fields_by_name},
    }
