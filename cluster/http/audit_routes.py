"""The routes that audit a receipt, and publish the keys that sign them."""

import base64
import math
from collections.abc import Callable
from dataclasses import asdict
from enum import Enum
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field
from pydantic_core import to_json

from foredraft.cluster.api import signing
from foredraft.cluster.api.offload import read_without_blocking
from foredraft.cluster.api.query import Query
from foredraft.cluster.api.receipts import AuditQuery
from foredraft.cluster.api.service import Service
from foredraft.cluster.grpc.receipts import read_audit
from foredraft.cluster.grpc.requests import to_request
from foredraft.cluster.http.anthropic.bodies import MessagesBody
from foredraft.cluster.http.anthropic.queries import messages_query
from foredraft.cluster.http.bodies import Body, Items
from foredraft.cluster.http.completions.bodies import ChatBody, CompletionBody
from foredraft.cluster.http.completions.queries import chat_query, completion_query
from foredraft.cluster.http.events import Json
from foredraft.cluster.http.responses.bodies import ResponsesBody
from foredraft.cluster.http.responses.queries import responses_query
from foredraft.cluster.http.responses.tools import offered_tools
from foredraft.cluster.http.transport import read_body, while_connected
from foredraft.decoding.errors import FieldError
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.receipts import from_json, record_request


class AuditBody(Body):
    has_token_ids = True

    receipt: dict[str, Any]
    request: dict[str, Any] | None = None  # The body that the receipt's caller sent.
    tolerance: float | None = None
    trusted_keys: Items[str] = Field(default_factory=list)
    cache_salt: str = ""


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/audit")
    async def audit(request: Request) -> Response:
        query = await read_without_blocking(_read, await read_body(request))
        findings = await while_connected(request.receive, service.auditor.audit(query))
        return JSONResponse(asdict(findings, dict_factory=_as_json))

    @routes.get("/public_keys")
    async def public_keys() -> Response:
        return JSONResponse({"public_keys": list(map(signing.spell, service.public_keys))})

    return routes


def _read(raw: bytes) -> AuditQuery:
    body = AuditBody.parse(raw)
    try:
        receipt = from_json(body.receipt)
    except ValueError as error:
        raise FieldError("receipt", str(error)) from None
    if body.request is not None:
        _take_callers_request(receipt, body.request)
    try:
        keys = [base64.b64decode(key, validate=True) for key in body.trusted_keys]
        audit = pb.AuditRequest(
            receipt=receipt, tolerance=body.tolerance, cache_salt=body.cache_salt, trusted_keys=keys
        )
    except ValueError:
        raise FieldError("trusted_keys", "each must be a public key in base64") from None
    return read_audit(audit.SerializeToString())


def _take_callers_request(receipt: pb.Receipt, sent: Json) -> None:
    """Put the caller's own request in place of the server's word for it, as the gRPC client does."""
    if receipt.http_route not in _READERS:
        raise FieldError("request", "goes only with a receipt from an HTTP route that generates")
    query = _READERS[receipt.http_route](to_json(sent))
    try:
        record_request(receipt, to_request(query))
    except ValueError:
        raise FieldError("request", "has a number that no server would have accepted") from None


def _read_response(raw: bytes) -> Query:
    body = ResponsesBody.parse(raw)
    return responses_query(body, offered_tools(body))


_READERS: dict[str, Callable[[bytes], Query]] = {
    "/v1/chat/completions": lambda raw: chat_query(ChatBody.parse(raw)),
    "/v1/completions": lambda raw: completion_query(CompletionBody.parse(raw)),
    "/v1/messages": lambda raw: messages_query(MessagesBody.parse(raw)),
    "/v1/responses": _read_response,
}


def _as_json(fields: list[tuple[str, Any]]) -> Json:
    """An enum is its word, and infinity is null."""
    words = {name: value.name.lower() for name, value in fields if isinstance(value, Enum)}
    return {name: None if value == math.inf else value for name, value in fields} | words
