"""All of our uses of Ray's private names. tests/server, tests/cluster and tests/hosts check their effects.

Twelve are replaced: three to start fewer processes, five to keep an embedded server's ports and messages in bounds,
two to guard and relay the HTTP proxy's calls, and two so that a replica outlives a proxy. What comes after those only
reads or calls what is private.
"""

import asyncio
import functools
import math
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import grpc
import ray
from ray._private import utils
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.serve._private import constants, default_impl, replica
from ray.serve._private.common import ReplicaQueueLengthInfo
from ray.serve._private.proxy import HTTPProxy
from ray.serve._private.proxy_request_response import gRPCStreamingType
from ray.serve.context import _get_global_client, _get_serve_request_context, _serve_request_context
from ray.serve.metrics import Counter
from ray.serve.request_router import PendingRequest, RunningReplica

from foredraft.cluster.addresses import join_address
from foredraft.cluster.limits import MAX_MESSAGE_BYTES
from foredraft.cluster.loopback import HOST_VARIABLE
from foredraft.cluster.text_files import read_text
from foredraft.cluster.tls import CERTIFICATE_VARIABLE, KEY_VARIABLE, Certificate
from foredraft.decoding.errors import StartupError

RELAYED = "foredraft.relayed"  # A key of an ASGI scope: see `wrap_http_proxy`.
# With this header, Serve would let a reply run on after its caller has gone.
_NEVER_CANCEL = constants.SERVE_HTTP_REQUEST_DISCONNECT_DISABLED_HEADER.encode()


def _replace(owner: object, name: str, value: object) -> None:
    getattr(owner, name)  # If Ray has renamed it, fail rather than run unpatched.
    setattr(owner, name, value)


def skip_cluster_services(metrics: bool) -> None:
    """Keep `ray.init` from starting processes that one node with no dashboard has no use for. Each of them polls."""
    for starter in ("start_monitor", "start_api_server", "start_log_monitor"):
        _replace(Node, starter, lambda *args, **kwargs: None)
    if metrics:  # The node's agent exports them. Its port for jobs is a fixed one, which two servers cannot share.
        _replace(RayParams, "__init__", functools.partialmethod(RayParams.__init__, dashboard_agent_listen_port=0))
    else:  # The agent must run all the same. As in a minimal install, it then opens no port.
        _replace(utils, "get_dashboard_dependency_error", ImportError)


def confine_proxy() -> None:
    """Bind the proxy's gRPC port to our host, not to every interface, and bound a request's size.

    Serve calls this in its proxy, as `loopback.private_environment` tells it to.
    """
    host = os.environ[HOST_VARIABLE]

    def listen_on_our_host(server: Any, wildcard_address: str) -> int:
        _, _, port = wildcard_address.rpartition(":")
        return _listen(server, join_address(host, int(port)))

    _replace(default_impl, "add_grpc_address", listen_on_our_host)
    # RAY_SERVE_GRPC_MAX_MESSAGE_SIZE would bound replies as well.
    constants.DEFAULT_GRPC_SERVER_OPTIONS[:] = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]


def secure_proxy() -> None:
    """Have a cluster's proxy speak TLS on its gRPC port. docs/tls.md says how Serve is told to call this."""
    if Certificate.from_environment() is None:
        raise StartupError(f"secure_proxy needs {CERTIFICATE_VARIABLE} and {KEY_VARIABLE}")
    _replace(default_impl, "add_grpc_address", _listen)


def _listen(server: Any, address: str) -> int:
    if (certificate := Certificate.from_environment()) is None:
        return server.add_insecure_port(address)
    chain, key = (read_text(Path(file)).encode() for file in certificate)  # gRPC would refuse a byte-order mark.
    return server.add_secure_port(address, grpc.ssl_server_credentials([(key, chain)]))


def confine_replica() -> None:
    """Keep to loopback the port that Serve opens in a replica. Call it in the constructor, which comes before that."""
    _replace(replica, "add_port_to_grpc_server", lambda server, wildcard: server.add_insecure_port("127.0.0.1:0"))


class ServeHttp(NamedTuple):
    forward: Callable[..., Coroutine[Any, Any, None]]  # Serve's own ASGI app.
    open_call: Callable[[], AbstractContextManager[None]]


@contextmanager
def _open_call(proxy: Any) -> Iterator[None]:
    """Keep a draining proxy from being stopped. Serve alone counts a call only until its replica has answered."""
    proxy._ongoing_requests_start()
    try:
        yield
    finally:
        proxy._ongoing_requests_end()


def wrap_http_proxy(middleware: Callable[..., Awaitable[None]]) -> None:
    """Send this proxy's HTTP calls to `middleware(ServeHttp, scope, receive, send)`.

    Serve's own way to add middleware is a variable in the environment of every node, which a Serve config cannot set.

    If the scope has `RELAYED`, Serve makes one unary call, `answer_http(scope, scope[RELAYED])`, which returns pickled
    ASGI messages. Left to itself it makes a streaming call, and the replica calls back twice to receive the request.
    """
    forward, send_request = HTTPProxy.__call__, HTTPProxy.send_request_to_replica

    async def call(proxy: HTTPProxy, *arguments: Any) -> None:
        serve = ServeHttp(functools.partial(forward, proxy), functools.partial(_open_call, proxy))
        await middleware(serve, *arguments)

    def send_relayed(proxy: HTTPProxy, *, handle: Any, proxy_request: Any, **others: Any) -> Any:
        scope = proxy_request.scope
        if relayed := scope.pop(RELAYED, None):
            scope["headers"] = [header for header in scope["headers"] if header[0] != _NEVER_CANCEL]
            handle = _unary_handle(handle, scope, relayed)
        return send_request(proxy, handle=handle, proxy_request=proxy_request, **others)

    _replace(HTTPProxy, "__call__", call)
    _replace(HTTPProxy, "send_request_to_replica", send_relayed)


def _unary_handle(handle: Any, *arguments: Any) -> Any:
    """Stands in for a deployment's handle, as far as the HTTP proxy uses it."""

    def remote(_: bytes) -> Any:
        context: Any = replace(_get_serve_request_context(), is_http_request=False)
        _serve_request_context.set(context)
        return handle.options(method_name="answer_http", stream=False).remote(*arguments)

    return SimpleNamespace(remote=remote, app_name=handle.app_name, deployment_name=handle.deployment_name)


def call_replicas_plainly(deployment: str) -> None:
    """Have this proxy reach that deployment's replicas by plain actor calls, so that its own loss cannot freeze them.

    Serve makes each call a generator, whose first item says whether the replica takes it. At a generator's end, Ray
    blocks the replica's event loop until the caller has acknowledged every item or is known to be dead. That takes a
    minute if the caller's host is cut off, and lasts for as long as the head is down.

    The replica's answer to a second call stands in for that item, so Serve still tries another if this one is dead.
    It never refuses, so a call is not moved to another replica if this one has just finished its drain, or is past
    `max_ongoing_requests`. The first gets UNAVAILABLE, and the second waits for a place.
    """
    send = RunningReplica.try_send_request

    def send_plainly(replica: RunningReplica, request: PendingRequest, with_rejection: bool) -> Any:
        if request.metadata.is_streaming or replica.replica_id.deployment_id.name != deployment:
            return send(replica, request, with_rejection)

        async def acceptance() -> ReplicaQueueLengthInfo:
            return ReplicaQueueLengthInfo(True, await replica.get_queue_len(deadline_s=math.inf))

        result = send(replica, request, with_rejection=False)
        _replace(result, "get_rejection_response", acceptance)
        return result

    _replace(RunningReplica, "try_send_request", send_plainly)


class ProxyIdentity(NamedTuple):
    actor_name: str  # Which a proxy shares with the one that it replaces.
    actor_id: str


class RemoteProxy:
    """A proxy, as a replica sees it."""

    def __init__(self, identity: ProxyIdentity) -> None:
        self._identity = identity
        self._actor: Any = None

    async def __call__(self, batch: object) -> None:
        """Call the function that it has given to `ServeProxy.accept_deliveries`."""
        if self._actor is None:
            self._actor = await asyncio.to_thread(ray.get_actor, self._identity.actor_name, constants.SERVE_NAMESPACE)
        await self._actor.__ray_call__.remote(_accept_delivery, self._identity, batch)


def _accept_delivery(actor: object, proxy: ProxyIdentity, batch: object) -> None:
    """Runs in the proxy, beside its event loop. If the batch was meant for an earlier proxy of that name, it raises."""
    _acceptors[proxy](batch)


_acceptors: dict[ProxyIdentity, Callable[[Any], object]] = {}


class ServeProxy:
    """The proxy behind the gRPC server that Serve hands to a servicer function."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._proxy = server.service_handler_factory.__self__
        context = ray.get_runtime_context()
        self.identity = ProxyIdentity(str(context.get_actor_name()), str(context.get_actor_id()))

    def accept_deliveries(self, accept: Callable[[Any], None]) -> None:
        """Have the running event loop call `accept` with each batch, in order.

        Ray runs `__ray_call__` on a thread of its own, even in an async actor. From there, a wake-up could be lost.
        """
        loop = asyncio.get_running_loop()
        _acceptors[self.identity] = lambda batch: loop.call_soon_threadsafe(accept, batch)

    def add_service(self, name: str, handlers: dict[str, grpc.RpcMethodHandler]) -> None:
        """Register handlers that run in the proxy. Serve would otherwise put its own in their place."""
        self._server.add_passthrough_service(name)
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    def forwarder(self, path: str) -> Callable[..., Any]:
        """Serve's own handler for a unary method, which calls a replica. It takes the request and the gRPC context."""
        return self._proxy.service_handler_factory(path, gRPCStreamingType.UNARY_UNARY)

    def applications(self, deployment: str) -> list[str]:
        """The names of the applications whose ingress is a deployment of this name."""
        return [each.app_name for each in self._proxy.proxy_router.endpoints if each.name == deployment]

    def match_route(self, path: str) -> tuple[str, str, str] | None:
        """The prefix, the application and the deployment that Serve would give an HTTP call to."""
        if (found := self._proxy.proxy_router.match_route(path)) is None:
            return None
        prefix, handle, _ = found
        return prefix, handle.app_name, handle.deployment_name

    async def call_replica(self, application: str, method: str, session_id: str) -> Any:
        """Call the replica that Serve's router picks. It waits while there is none."""
        _, handle, _ = self._proxy.proxy_router.get_handle_for_endpoint(application)
        response = handle.options(method_name=method, stream=False, session_id=session_id).remote()
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise

    def is_draining(self) -> bool:
        return self._proxy._is_draining()

    def open_call(self) -> AbstractContextManager[None]:
        return _open_call(self._proxy)


def request_id() -> str:
    """Serve's id of the call in hand, which its caller may have chosen."""
    return _get_serve_request_context().request_id


def count(counter: Counter, amount: float, labels: dict[str, str] | None) -> None:
    """Add to a counter. Unlike `inc`, this takes a zero."""
    counter._record(amount, labels)


def serve_details() -> dict[str, Any] | None:
    """What the dashboard's /api/serve/applications/ would answer, or None if Serve has not been started."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return None if client is None else client.get_serve_details()


def flush_proxy(seconds: float) -> None:
    """Wait, for `seconds` at most, until the proxy has passed on all that the replica gave it."""
    deadline = time.monotonic() + seconds
    client = _get_global_client()
    assert client is not None
    (proxy,) = ray.get(client._controller.get_proxies.remote()).values()
    ray.get(proxy.update_draining.remote(True))
    while not ray.get(proxy.is_drained.remote()) and time.monotonic() < deadline:
        time.sleep(0.05)
