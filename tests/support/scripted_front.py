"""The real gRPC front on a real port, behind the real guards of the proxy, over the scripted engine and with no Ray."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace

import grpc
from anyio.from_thread import start_blocking_portal

from foredraft.client import Client
from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.grpc.front import GrpcFront
from foredraft.cluster.proxy.grpc_calls import add_handlers
from foredraft.cluster.proxy.health import Health
from foredraft.cluster.proxy.uploads import Uploads
from foredraft.cluster.relay.courier import Couriers
from foredraft.cluster.relay.inbox import Inboxes
from support.scripted_engine import scripted_service


@dataclass
class Load:
    open_requests: int


def scripted_front(tokenizer, script, api_key=None, **settings):
    return front_of(scripted_service(tokenizer, script, **settings), api_key)


@contextlib.contextmanager
def front_of(service, api_key=None):
    """Yields `address`, a `client`, a bare `channel` and the `engine`."""
    engine = service.engine
    engine.serving = True
    engine.load = lambda: Load(len(engine.live))
    inboxes = Inboxes("the proxy")

    async def deliver(batch):
        inboxes.deliver(batch)

    front = GrpcFront(service, engine, ApiKey(api_key), Couriers(lambda proxy: deliver))
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(_serving(front, engine, inboxes)) as address,
        Client(address, api_key=api_key or "", timeout=120, retry_seconds=0) as client,
        grpc.insecure_channel(address) as channel,
    ):
        yield SimpleNamespace(address=address, client=client, channel=channel, engine=engine)


@contextlib.asynccontextmanager
async def _serving(front, engine, inboxes):
    async def is_serving():
        return engine.serving

    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    health = Health(is_serving, lambda: False)
    add_handlers(_Proxy(server, front), Uploads(), inboxes, lambda application: health)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"127.0.0.1:{port}"
    await server.stop(None)


class _Proxy:
    """Stands in for `ray_internals.ServeProxy`, with the front as its one replica."""

    open_call = staticmethod(contextlib.nullcontext)

    def __init__(self, server, front):
        self._server, self._front = server, front

    def add_service(self, name, handlers):
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    def forwarder(self, path):
        method = getattr(self._front, path.rpartition("/")[2])

        async def forward(request, context):
            try:
                return (await method(request, context)).SerializeToString()
            except Exception as error:
                context.set_code(context.code() or grpc.StatusCode.INTERNAL)
                context.set_details(context.details() or repr(error))
                return b""

        return forward
