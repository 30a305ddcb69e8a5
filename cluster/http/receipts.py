"""The receipts of one HTTP call. They are those of gRPC, in the file's format, and the server writes all of them."""

import asyncio
import hashlib
from functools import cached_property

from fastapi import Request

from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.query import Chunk, Query
from foredraft.cluster.api.service import Reply, Service
from foredraft.cluster.grpc.receipts import write_receipt
from foredraft.cluster.grpc.requests import to_request
from foredraft.cluster.http.events import Json
from foredraft.cluster.http.transport import route_path
from foredraft.decoding.errors import FieldError
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.receipts import as_json


class Receipts:
    def __init__(self, service: Service, request: Request, body: bytes, query: Query) -> None:
        if query.receipt and isinstance(query.input, Chat):
            _check_recordable(query.input)
        self._signer, self._query = service.signer, query
        self._route = route_path(request)
        self._body = body if query.receipt else b""

    async def of(self, reply: Reply, chunk: Chunk) -> Json:
        """The field that a chunk adds to its choice: `receipt` if it is the last and one was asked for, else none."""
        if not (chunk.summary and (issued := reply.issued)):
            return {}

        def write() -> Json:
            source = {"http_route": self._route, "http_body_sha256": hashlib.sha256(self._body).hexdigest()}
            return as_json(write_receipt(issued, self._request, chunk, self._signer, **source))

        return {"receipt": await asyncio.to_thread(write)}

    @cached_property
    def _request(self) -> pb.GenerateRequest:
        return to_request(self._query)


def _check_recordable(chat: Chat) -> None:
    """Refuse a chat that an audit could render otherwise. A template tells empty from unset, and protobuf does not."""
    for field in ("name", "tool_call_id"):
        if any(message.get(field) == "" for message in chat.messages):
            raise FieldError("receipt", f"cannot record a message whose {field} is empty")
