"""Translation between the gRPC messages of receipts and audits and their own types. `Auditor` checks the values."""

from typing import Any

from foredraft.cluster.api.receipts import AuditQuery, Findings, Issued, Receipt
from foredraft.cluster.grpc.messages import FINISH_REASONS, read_origins, to_query
from foredraft.cluster.grpc.wire import parse_request
from foredraft.decoding.errors import InvalidRequestError
from foredraft.decoding.request import SAMPLING_OPTIONS
from foredraft.protos import decoder_pb2 as pb

_FINISHES = {number: finish for finish, number in FINISH_REASONS.items()}


def write_issued(issued: Issued) -> pb.Receipt:
    fields = vars(issued).copy()
    sampling = fields.pop("sampling")
    fields["date"] = issued.date and issued.date.isoformat()
    return pb.Receipt(**fields, sampling_defaults={name: getattr(sampling, name) for name in SAMPLING_OPTIONS})


def read_audit(wire: bytes) -> AuditQuery:
    request = parse_request(pb.AuditRequest, wire)
    if not request.HasField("receipt"):
        raise InvalidRequestError("the request has no receipt")
    tolerance = request.tolerance if request.HasField("tolerance") else None
    return AuditQuery(_receipt(request.receipt), tolerance, request.cache_salt)


def _receipt(receipt: pb.Receipt) -> Receipt:
    if not receipt.request.WhichOneof("input"):
        raise InvalidRequestError("the receipt has no request with an input")
    if receipt.sampling_defaults.logit_bias:
        raise InvalidRequestError("the receipt has a logit_bias among its defaults, where no server puts one")
    # What the caller asked for wins, so a server that quietly sampled otherwise is found out.
    receipt.sampling_defaults.MergeFrom(receipt.request.sampling)
    receipt.request.sampling.CopyFrom(receipt.sampling_defaults)
    if receipt.request.HasField("chat"):
        chat = receipt.request.chat
        chat.date = chat.date or receipt.date
        if not chat.HasField("separate_reasoning"):
            chat.separate_reasoning = receipt.separate_reasoning
    return Receipt(
        issued=Issued(
            sampler_version=receipt.sampler_version,
            target=receipt.target,
            fingerprint=receipt.fingerprint,
            tokenizer_digest=receipt.tokenizer_digest,
            prompt_ids=tuple(receipt.prompt_ids),
            max_tokens=receipt.max_tokens,
            served_model_name=receipt.served_model_name,
        ),
        query=to_query(receipt.request),
        index=receipt.index,
        text=receipt.text,
        token_ids=tuple(receipt.token_ids),
        origins=read_origins(receipt.origins),
        finish=_FINISHES.get(receipt.finish_reason),
    )


def write_findings(findings: Findings) -> pb.AuditResponse:
    departures = [vars(each) | {"excuse": f"EXCUSE_{each.excuse.name}"} for each in findings.departures]
    spelled: dict[str, Any] = {"verdict": f"VERDICT_{findings.verdict.name}", "departures": departures}
    return pb.AuditResponse(**vars(findings) | spelled)
