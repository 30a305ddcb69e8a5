"""The gRPC methods. Serve calls each by its bare name, with the request's bytes and a `grpc_context`."""

import asyncio
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from google.protobuf.empty_pb2 import Empty
from grpc import StatusCode
from ray.serve.grpc_util import RayServegRPCContext as Context

from foredraft.cluster import limits
from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.api.callers import Callers
from foredraft.cluster.api.offload import read_without_blocking
from foredraft.cluster.api.query import Chunk
from foredraft.cluster.api.signing import Signer
from foredraft.cluster.api.tenants import CALLER
from foredraft.cluster.grpc.chats import write_parts
from foredraft.cluster.grpc.messages import read_query, read_tokenize_input, write_chunk
from foredraft.cluster.grpc.receipts import read_audit, servers_part, write_findings, write_receipt
from foredraft.cluster.grpc.status import abort, reporting_errors
from foredraft.cluster.grpc.wire import parse_request
from foredraft.cluster.relay.courier import Couriers
from foredraft.cluster.relay.inbox import Relayed
from foredraft.decoding.request import MAX_DRAFT_TOKENS
from foredraft.protos import decoder_pb2 as pb

if TYPE_CHECKING:  # They import transformers, and the process that builds the application imports this module.
    from foredraft.cluster.api.service import Reply, Service
    from foredraft.cluster.engine.engine import Engine


class GrpcFront:
    def __init__(self, service: "Service", engine: "Engine", api_key: ApiKey, couriers: Couriers) -> None:
        self._service = service
        self._engine = engine
        self._api_key = api_key
        self._callers = Callers(api_key, service.config.api_keys_file)
        self._couriers = couriers

    async def Generate(self, wire: bytes, grpc_context: Context) -> pb.GenerateResponse:
        self._admit(grpc_context)
        with reporting_errors(grpc_context):
            request, query = await read_without_blocking(read_query, wire)
            async with self._service.open(query) as reply:
                return await _whole(_Responder(request, reply, self._service.signer))

    async def GenerateStream(self, request: Relayed, grpc_context: Context) -> Empty:
        """Send the reply's messages through the relay. To Serve this is a unary call."""
        self._admit(grpc_context)
        with reporting_errors(grpc_context):
            asked, query = await read_without_blocking(read_query, request.body)
            async with (
                self._couriers.open(request.reply_to) as outlet,
                self._service.open(query) as reply,
                aclosing(reply.chunks()) as chunks,
            ):
                responder = _Responder(asked, reply, self._service.signer)
                async for chunk in chunks:
                    await outlet.send((await responder.message(chunk)).SerializeToString())
        return Empty()

    async def Audit(self, wire: bytes, grpc_context: Context) -> pb.AuditResponse:
        self._admit(grpc_context)
        with reporting_errors(grpc_context):
            query = await read_without_blocking(read_audit, wire)
            return write_findings(await self._service.auditor.audit(query))

    async def Tokenize(self, wire: bytes, grpc_context: Context) -> pb.TokenizeResponse:
        self._admit(grpc_context)
        with reporting_errors(grpc_context):
            given = await read_without_blocking(read_tokenize_input, wire)
            return pb.TokenizeResponse(token_ids=await self._service.tokenize(given))

    async def GetModelInfo(self, wire: bytes, grpc_context: Context) -> pb.GetModelInfoResponse:
        self._admit(grpc_context)
        with reporting_errors(grpc_context):
            parse_request(pb.GetModelInfoRequest, wire)
            config, info = self._service.config, self._engine.info
            return pb.GetModelInfoResponse(
                target=config.target,
                served_model_name=config.model_name,
                public_keys=self._service.public_keys,
                drafter=config.drafter,
                vocab_size=info.vocab_size,
                context_length=info.context_length,
                fingerprint=info.fingerprint,
                invariant=info.invariant,
                device=info.device,
                dtype=info.dtype,
                kernels=info.kernels,
                limits=pb.Limits(
                    max_message_bytes=limits.MAX_MESSAGE_BYTES,
                    max_choices=config.max_choices,
                    max_logprobs=limits.MAX_LOGPROBS,
                    max_stop_strings=limits.MAX_STOP_STRINGS,
                    max_stop_length=limits.MAX_STOP_CHARS,
                    max_draft_tokens=MAX_DRAFT_TOKENS,
                    default_max_tokens=config.default_max_tokens,
                    max_running=config.max_running,
                    max_queued=config.max_queued,
                    allow_lossy=config.allow_lossy,
                ),
                load=asdict(self._engine.load()),
            )

    def _admit(self, context: Context) -> None:
        """Refuse a call that lacks the key, before it is parsed."""
        tenant = self._callers.identify(dict(context.invocation_metadata()).get("authorization"))
        if tenant is None:
            raise abort(context, StatusCode.UNAUTHENTICATED, "invalid_api_key", "the API key is missing or wrong")
        CALLER.set(tenant)


class _Responder:
    """Writes the messages of one reply."""

    def __init__(self, request: pb.GenerateRequest, reply: "Reply", signer: Signer | None) -> None:
        self.reply = reply
        self._request, self._signer = request, signer
        self._begun = set(reply.resumed_choices)

    async def message(self, chunk: Chunk) -> pb.GenerateResponse:
        """The message for a chunk. A choice's first has what it takes to resume it, and its last the receipt."""
        reply, response = self.reply, write_chunk(chunk)
        if chunk.index not in self._begun:
            self._begun.add(chunk.index)
            response.seed, response.fingerprint = reply.seed, reply.fingerprint
            response.request_digest = reply.request_digest
            response.date = reply.date.isoformat() if reply.date else ""
        if chunk.summary and reply.issued:
            receipt = await asyncio.to_thread(write_receipt, reply.issued, self._request, chunk, self._signer)
            response.receipt.CopyFrom(servers_part(receipt))
        return response


async def _whole(responder: _Responder) -> pb.GenerateResponse:
    """The stream's messages as one. They are merged as they come, so that no step takes long."""
    reply, whole = responder.reply, pb.GenerateResponse()
    messages = {index: whole.other_choices.add() if place else whole for place, index in enumerate(reply.indexes)}
    unmerged: dict[int, list[Chunk]] = {index: [] for index in reply.indexes}  # Merging would replace a string.
    async with aclosing(reply.chunks()) as chunks:
        async for chunk in chunks:
            message, so_far = messages[chunk.index], unmerged[chunk.index]
            message.MergeFrom(await responder.message(replace(chunk, text="", parts=())))
            so_far.append(Chunk(chunk.index, chunk.text, (), (), (), parts=chunk.parts))
            if chunk.summary:
                text, parts = "".join(each.text for each in so_far), (part for each in so_far for part in each.parts)
                message.MergeFrom(pb.GenerateResponse(text=text, **write_parts(parts)))
    return whole
