"""The proxy's gRPC handlers. A request goes on to the replica as bytes, which spares the proxy a parse."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

import grpc
from grpc.aio import EOF, ServicerContext
from grpc_health.v1 import health_pb2

from foredraft.cluster import limits
from foredraft.cluster.grpc.status import REASON_KEY, move_reason_to_trailer, status_of
from foredraft.cluster.proxy.grpc_health import GrpcHealth
from foredraft.cluster.proxy.health import Health
from foredraft.cluster.proxy.joining import join_responses
from foredraft.cluster.proxy.refusals import Refusals
from foredraft.cluster.proxy.sessions import with_serves_session_key
from foredraft.cluster.proxy.uploads import Uploads
from foredraft.cluster.ray_internals import ServeProxy
from foredraft.cluster.relay.inbox import Inboxes, Relayed
from foredraft.decoding.errors import ForedraftError, InvalidRequestError, SlowCallerError
from foredraft.protos import decoder_pb2

DECODER = decoder_pb2.DESCRIPTOR.services_by_name["Decoder"]
HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_CALLERS_METADATA = ("authorization", "application")

# It returns the response, or writes a stream of them to the context.
Answer = Callable[[bytes, ServicerContext], Awaitable[bytes | None]]


def add_handlers(proxy: ServeProxy, uploads: Uploads, inboxes: Inboxes, health_of: Callable[[str], Health]) -> None:
    """Register the decoder and the health service."""
    own_answers = GrpcHealth(health_of, DECODER.full_name)
    for service in (DECODER, HEALTH):
        handlers: dict[str, grpc.RpcMethodHandler] = {}
        for method in service.methods:
            if service is HEALTH:
                answer = getattr(own_answers, method.name)
            else:
                forward = proxy.forwarder(f"/{service.full_name}/{method.name}")
                answer = partial(_relay_stream, forward, inboxes) if method.server_streaming else forward
            handlers[method.name] = _handler(answer, method.server_streaming, proxy, uploads)
        proxy.add_service(service.full_name, handlers)


def _handler(answer: Answer, streams: bool, proxy: ServeProxy, uploads: Uploads) -> grpc.RpcMethodHandler:
    """A handler that reads the request itself, since gRPC would wait for it without end. The wire is the same."""
    refusals = Refusals[tuple[str, Any]]()  # The details and the trailers.

    async def handle(_: object, context: ServicerContext) -> bytes | None:
        try:
            async with uploads.arriving():
                wire = await context.read()
            if wire is EOF:
                raise InvalidRequestError("the call has no request")
            if len(wire) > limits.MAX_MESSAGE_BYTES:  # In gRPC's own words, which it uses where it has the limit.
                details = f"Received message larger than max ({len(wire)} vs. {limits.MAX_MESSAGE_BYTES})"
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, details, ((REASON_KEY, "invalid_request"),))
            caller = tuple(value for key, value in context.invocation_metadata() or () if key in _CALLERS_METADATA)
            if refusal := refusals.standing(caller):
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, *refusal)
            with uploads.holding(len(wire)), proxy.open_call():
                response = await answer(wire, with_serves_session_key(context))
            move_reason_to_trailer(context)
            if context.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                refusals.note(caller, (context.details(), context.trailing_metadata()))
            return response
        except ForedraftError as error:
            code, reason = status_of(error)
            await context.abort(code, str(error), ((REASON_KEY, reason),))

    return grpc.stream_stream_rpc_method_handler(handle) if streams else grpc.stream_unary_rpc_method_handler(handle)


async def _relay_stream(
    forward: Callable[[Relayed, ServicerContext], Coroutine[Any, Any, bytes]],
    inboxes: Inboxes,
    wire: bytes,
    context: ServicerContext,
) -> None:
    """Pass the replica's messages on. However that ends, the replica's call ends too. `forward` sets the status."""
    begun = False
    with inboxes.open() as inbox:
        async with inbox.during(forward(Relayed(wire, inbox.address), context)) as backlogs:
            async for backlog in backlogs:
                if not begun:  # Apart from the first message, or no status could follow should that one never be read.
                    await context.send_initial_metadata(())
                    begun = True
                for message in join_responses(backlog):
                    await _write(context, message)


async def _write(context: ServicerContext, message: bytes) -> None:
    try:
        async with asyncio.timeout(limits.READER_SECONDS):
            await context.write(message)
    except TimeoutError:
        raise SlowCallerError(f"the caller read nothing for {limits.READER_SECONDS} s") from None
