"""The real gRPC front on a real port, over the scripted engine and with no Ray."""

import contextlib
import inspect
from dataclasses import dataclass
from types import SimpleNamespace

import grpc
from anyio.from_thread import start_blocking_portal

from foredraft.client import Client
from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.grpc.front import GrpcFront
from foredraft.cluster.grpc.services import DECODER, HEALTH
from support.scripted_engine import scripted_service


@dataclass
class Load:
    open_requests: int


@contextlib.contextmanager
def scripted_front(tokenizer, script, api_key=None, **settings):
    """Yields `address`, a `client`, a bare `channel` and the `engine`."""
    service = scripted_service(tokenizer, script, **settings)
    engine = service.engine
    engine.serving = True
    engine.load = lambda: Load(len(engine.live))
    front = GrpcFront(service, engine, ApiKey(api_key))
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(_serving(front)) as address,
        Client(address, api_key=api_key or "", timeout=120, retry_seconds=0) as client,
        grpc.insecure_channel(address) as channel,
    ):
        yield SimpleNamespace(address=address, client=client, channel=channel, engine=engine)


@contextlib.asynccontextmanager
async def _serving(front):
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    for service in (DECODER, HEALTH):
        handlers = {method.name: _as_serve_calls_it(getattr(front, method.name)) for method in service.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"127.0.0.1:{port}"
    await server.stop(None)


def _as_serve_calls_it(method):
    def call(wire, context):
        return method(wire, *[context] * ("grpc_context" in inspect.signature(method).parameters))

    async def end(context, error):
        await context.abort(context.code() or grpc.StatusCode.INTERNAL, context.details() or repr(error))

    async def unary(wire, context):
        try:
            return (await call(wire, context)).SerializeToString()
        except Exception as error:
            await end(context, error)

    async def stream(wire, context):
        try:
            async with contextlib.aclosing(call(wire, context)) as messages:
                async for message in messages:
                    await context.write(message.SerializeToString())
        except Exception as error:
            await end(context, error)

    if inspect.isasyncgenfunction(method):
        return grpc.unary_stream_rpc_method_handler(stream)
    return grpc.unary_unary_rpc_method_handler(unary)
