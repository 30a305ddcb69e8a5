"""The gRPC methods. Serve calls each by its bare name, with the request's bytes and a `grpc_context`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from typing import TYPE_CHECKING

from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthListResponse
from grpc_health.v1.health_pb2 import HealthCheckResponse as Health
from ray.serve.grpc_util import RayServegRPCContext as Context

from foredraft.cluster import limits
from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.api.offload import read_without_blocking
from foredraft.cluster.api.query import Chunk
from foredraft.cluster.grpc.messages import read_query, read_tokenize_input, write_chunk
from foredraft.cluster.grpc.receipts import read_audit, write_findings, write_issued
from foredraft.cluster.grpc.services import DECODER
from foredraft.cluster.grpc.status import abort, reporting_errors
from foredraft.cluster.grpc.wire import parse, parse_request
from foredraft.decoding.request import MAX_DRAFT_TOKENS
from foredraft.protos import decoder_pb2 as pb

if TYPE_CHECKING:  # They import transformers, and the process that builds the application imports this module.
    from foredraft.cluster.api.service import Reply, Service
    from foredraft.cluster.engine.engine import Engine

_HEALTH_NAMES = ("", DECODER.full_name)
_WATCH_PERIOD_SECONDS = 0.2


class GrpcFront:
    def __init__(self, service: "Service", engine: "Engine", api_key: ApiKey) -> None:
        self._service = service
        self._engine = engine
        self._api_key = api_key
        self._watches_end = False

    async def Generate(self, wire: bytes, grpc_context: Context) -> pb.GenerateResponse:
        self._admit(wire, grpc_context)
        with reporting_errors(grpc_context):
            reply = await self._service.open(await read_without_blocking(read_query, wire))
            first, *others = (_response(chunk, reply, opens_choice=True) for chunk in await reply.collect())
            first.other_choices.extend(others)
            return first

    async def GenerateStream(self, wire: bytes, grpc_context: Context) -> AsyncIterator[pb.GenerateResponse]:
        self._admit(wire, grpc_context)
        with reporting_errors(grpc_context):
            reply = await self._service.open(await read_without_blocking(read_query, wire))
            begun: set[int] = set()
            async with aclosing(reply.chunks()) as chunks:
                async for chunk in chunks:
                    yield _response(chunk, reply, opens_choice=chunk.index not in begun)
                    begun.add(chunk.index)

    async def Audit(self, wire: bytes, grpc_context: Context) -> pb.AuditResponse:
        self._admit(wire, grpc_context)
        with reporting_errors(grpc_context):
            query = await read_without_blocking(read_audit, wire)
            return write_findings(await self._service.auditor.audit(query))

    async def Tokenize(self, wire: bytes, grpc_context: Context) -> pb.TokenizeResponse:
        self._admit(wire, grpc_context)
        with reporting_errors(grpc_context):
            given = await read_without_blocking(read_tokenize_input, wire)
            return pb.TokenizeResponse(token_ids=await self._service.tokenize(given))

    async def GetModelInfo(self, wire: bytes, grpc_context: Context) -> pb.GetModelInfoResponse:
        self._admit(wire, grpc_context)
        with reporting_errors(grpc_context):
            parse_request(pb.GetModelInfoRequest, wire)
            config, info = self._service.config, self._engine.info
            return pb.GetModelInfoResponse(
                target=config.target,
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

    # grpc.health.v1, which needs no key because probes carry none.

    async def Check(self, wire: bytes, grpc_context: Context) -> Health:
        with reporting_errors(grpc_context):
            health = self._health(parse(HealthCheckRequest, wire).service)
        if health.status == Health.SERVICE_UNKNOWN:
            raise abort(grpc_context, StatusCode.NOT_FOUND, f"the only service here is {DECODER.full_name}")
        return health

    async def List(self, wire: bytes) -> HealthListResponse:
        return HealthListResponse(statuses={name: self._health(name) for name in _HEALTH_NAMES})

    async def Watch(self, wire: bytes, grpc_context: Context) -> AsyncIterator[Health]:
        with reporting_errors(grpc_context):
            name = parse(HealthCheckRequest, wire).service
        reported = None
        while True:
            if (health := self._health(name)) != reported:
                reported = health
                yield health
            elif self._watches_end:
                return
            await asyncio.sleep(_WATCH_PERIOD_SECONDS)

    async def drain(self) -> None:
        """Let open requests finish, then end the health watches, which would keep the server from stopping."""
        await self._engine.drain(self._service.config.drain_seconds)
        self._end_health_watches()

    def _end_health_watches(self) -> None:
        """Have each watch end once it has reported the present status."""
        self._watches_end = True

    def _health(self, name: str) -> Health:
        if name not in _HEALTH_NAMES:
            return Health(status=Health.SERVICE_UNKNOWN)
        return Health(status=Health.SERVING if self._engine.serving else Health.NOT_SERVING)

    def _admit(self, wire: bytes, context: Context) -> None:
        """Refuse a call that lacks the key or is too large, before it is parsed."""
        if not self._api_key.admits(dict(context.invocation_metadata()).get("authorization")):
            raise abort(context, StatusCode.UNAUTHENTICATED, "the API key is missing or wrong")
        if len(wire) > limits.MAX_MESSAGE_BYTES:  # In gRPC's own words, since a proxy that has the limit uses them.
            details = f"Received message larger than max ({len(wire)} vs. {limits.MAX_MESSAGE_BYTES})"
            raise abort(context, StatusCode.RESOURCE_EXHAUSTED, details)


def _response(chunk: Chunk, reply: "Reply", opens_choice: bool) -> pb.GenerateResponse:
    """A chunk as a message. A choice's first has what it takes to resume it, and its last the receipt."""
    response = write_chunk(chunk)
    if opens_choice and chunk.index not in reply.resumed_choices:
        response.seed, response.fingerprint = reply.seed, reply.fingerprint
        response.request_digest = reply.request_digest
    if chunk.summary and reply.issued:
        response.receipt.CopyFrom(write_issued(reply.issued))
    return response
