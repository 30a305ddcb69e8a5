"""Puts the handlers and guards of this package into a proxy."""

import grpc

from foredraft.cluster import ray_internals
from foredraft.cluster.grpc.status import keep_aborts_out_of_the_log
from foredraft.cluster.loopback import is_embedded
from foredraft.cluster.proxy.grpc_calls import add_handlers
from foredraft.cluster.proxy.health import Health
from foredraft.cluster.proxy.http_calls import HttpGuard
from foredraft.cluster.proxy.uploads import Uploads
from foredraft.cluster.scaling import routing


def install(server: grpc.Server) -> None:
    """`server` is the proxy's gRPC server, which has not started yet."""
    keep_aborts_out_of_the_log()
    proxy = ray_internals.ServeProxy(server)
    health_paths: tuple[str, ...]
    if is_embedded():
        health_paths, reroute_seconds = ("/health", "/-/healthz"), 0.0
    else:  # Serve's /-/healthz speaks of the proxy alone, and KubeRay relies on that.
        health_paths, reroute_seconds = ("/health",), 3 * routing.REPORT_SECONDS
    health = Health(lambda: proxy.call_replica("is_serving"), proxy.is_draining, reroute_seconds)
    uploads = Uploads()
    add_handlers(proxy, uploads, health)
    ray_internals.wrap_http_proxy(HttpGuard(uploads, health, health_paths))
