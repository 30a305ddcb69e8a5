"""Puts the handlers and guards of this package into a proxy."""

import grpc

from foredraft.cluster import ray_internals
from foredraft.cluster.grpc.status import keep_aborts_out_of_the_log
from foredraft.cluster.loopback import is_embedded
from foredraft.cluster.proxy.applications import DEPLOYMENT, Applications
from foredraft.cluster.proxy.grpc_calls import add_handlers
from foredraft.cluster.proxy.http_calls import HttpGuard
from foredraft.cluster.proxy.uploads import Uploads
from foredraft.cluster.relay.inbox import Inboxes


def install(server: grpc.Server) -> None:
    """Install them in the proxy whose gRPC server this is, before that server starts."""
    keep_aborts_out_of_the_log()
    proxy = ray_internals.ServeProxy(server)
    applications, uploads = Applications(proxy), Uploads()
    inboxes = Inboxes(proxy.identity)
    proxy.accept_deliveries(inboxes.deliver)
    # On a cluster, Serve's /-/healthz speaks of the proxy alone, and KubeRay relies on that.
    health_paths = ("/health", "/-/healthz") if is_embedded() else ("/health",)
    ray_internals.call_replicas_plainly(DEPLOYMENT)
    add_handlers(proxy, uploads, inboxes, applications.health)
    ray_internals.wrap_http_proxy(HttpGuard(uploads, inboxes, applications.route, health_paths))
