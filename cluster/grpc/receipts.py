"""Translation between the messages of receipts and audits and their own types. `Auditor` checks the values."""

import datetime
from dataclasses import asdict
from typing import Any

from foredraft.cluster.api import signing
from foredraft.cluster.api.query import Chunk
from foredraft.cluster.api.receipts import AuditQuery, Findings, Identity, Issued, Receipt, Signed
from foredraft.cluster.grpc.chats import write_parts
from foredraft.cluster.grpc.messages import FINISH_REASONS, read_origins, to_query, write_origins
from foredraft.cluster.grpc.wire import optional, parse_request
from foredraft.decoding.errors import InvalidRequestError
from foredraft.decoding.request import SAMPLING_OPTIONS
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.receipts import record_reply, record_request, signed_bytes
from foredraft.text.replies.parts import Message, ToolCall

_FINISHES = {number: finish for finish, number in FINISH_REASONS.items()}
_CALLERS_PART = ("request", "index", "text", "message", "token_ids", "origins", "finish_reason")


def write_receipt(
    issued: Issued, request: pb.GenerateRequest, last: Chunk, signer: signing.Signer | None, **http_fields: Any
) -> pb.Receipt:
    """The whole receipt of the choice that `last` ends. It can be large, so use a thread."""
    assert last.summary and last.transcript and issued.sampling
    receipt = pb.Receipt(
        **asdict(issued.identity),
        sampler_version=issued.sampler_version,
        fingerprint=issued.fingerprint,
        tokenizer_digest=issued.tokenizer_digest,
        prompt_ids=issued.prompt_ids,
        sampling_defaults={name: getattr(issued.sampling, name) for name in SAMPLING_OPTIONS},
        max_tokens=issued.max_tokens,
        date=issued.date.isoformat() if issued.date else "",
        separate_reasoning=issued.separate_reasoning,
        index=last.index,
        token_ids=last.transcript.token_ids,
        origins=write_origins(last.transcript.origins),
        finish_reason=FINISH_REASONS[last.summary.finish],
        **http_fields,
    )
    record_request(receipt, request)
    record_reply(receipt, [pb.GenerateResponse(text=last.transcript.text, **write_parts(last.transcript.parts))])
    if signer:
        key = signer.content.private
        receipt.resumed_tokens = last.transcript.resumed_tokens
        receipt.signed_at = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        receipt.public_key = signing.public_bytes(key)
        receipt.signature = key.sign(signed_bytes(receipt))
    return receipt


def servers_part(receipt: pb.Receipt) -> pb.Receipt:
    """The receipt, with what a gRPC caller knows by itself taken out."""
    for name in _CALLERS_PART:
        receipt.ClearField(name)
    return receipt


def read_audit(wire: bytes) -> AuditQuery:
    request = parse_request(pb.AuditRequest, wire)
    if not request.HasField("receipt"):
        raise InvalidRequestError("the request has no receipt")
    if any(len(key) != signing.PUBLIC_KEY_BYTES for key in request.trusted_keys):
        raise InvalidRequestError(
            f"a trusted key must be the {signing.PUBLIC_KEY_BYTES} bytes of an Ed25519 public key"
        )
    signed = _signed(request.receipt, set(request.trusted_keys))  # Before the defaults are merged in.
    receipt, tolerance = _receipt(request.receipt), optional(request, "tolerance")
    return AuditQuery(receipt, tolerance, request.cache_salt, signed, has_trusted_keys=bool(request.trusted_keys))


def _signed(receipt: pb.Receipt, trusted_keys: set[bytes]) -> Signed:
    if not receipt.signature:
        return Signed.NOT
    if not signing.is_valid(receipt.signature, signed_bytes(receipt), receipt.public_key):
        return Signed.INVALID
    return Signed.BY_TRUSTED_KEY if receipt.public_key in trusted_keys else Signed.BY_UNKNOWN_KEY


def _receipt(receipt: pb.Receipt) -> Receipt:
    if not receipt.request.WhichOneof("input"):
        raise InvalidRequestError("the receipt has no request with an input")
    defaults = _fill_in_defaults(receipt)
    return Receipt(
        issued=Issued(
            sampler_version=receipt.sampler_version,
            identity=Identity(receipt.target, receipt.revision, receipt.adapter, receipt.served_model_name),
            fingerprint=receipt.fingerprint,
            tokenizer_digest=receipt.tokenizer_digest,
            prompt_ids=tuple(receipt.prompt_ids),
            max_tokens=receipt.max_tokens,
        ),
        query=to_query(receipt.request),
        defaults=defaults,
        index=receipt.index,
        text=receipt.text,
        message=_message(receipt.message) if receipt.HasField("message") else None,
        token_ids=tuple(receipt.token_ids),
        origins=read_origins(receipt.origins),
        finish=_FINISHES.get(receipt.finish_reason),
        resumed_tokens=receipt.resumed_tokens,
        http_route=receipt.http_route,
    )


def _message(message: pb.ChatMessage) -> Message:
    calls = [ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls]
    return Message(message.reasoning_content, message.content, calls)


def _fill_in_defaults(receipt: pb.Receipt) -> dict[str, object]:
    """Give the receipt's request the server's values where it has none, and return those.

    What the caller asked for wins, so a server that quietly did otherwise is found out.
    """
    if receipt.sampling_defaults.logit_bias:
        raise InvalidRequestError("the receipt has a logit_bias among its defaults, where no server puts one")
    sampling, chat, filled = receipt.request.sampling, receipt.request.chat, {}
    for field, value in receipt.sampling_defaults.ListFields():
        if not sampling.HasField(field.name):
            setattr(sampling, field.name, value)
            filled[field.name] = value
    if receipt.request.HasField("chat"):
        if receipt.date and not chat.date:
            filled["date"] = chat.date = receipt.date
        if not chat.HasField("separate_reasoning"):
            chat.separate_reasoning = receipt.separate_reasoning
            filled |= {"separate_reasoning": True} if receipt.separate_reasoning else {}
    return filled


def write_findings(findings: Findings) -> pb.AuditResponse:
    departures = [vars(each) | {"excuse": f"EXCUSE_{each.excuse.name}"} for each in findings.departures]
    spelled: dict[str, Any] = {
        "verdict": f"VERDICT_{findings.verdict.name}",
        "signed": f"SIGNED_{findings.signed.name}",
        "departures": departures,
    }
    return pb.AuditResponse(**vars(findings) | spelled)
