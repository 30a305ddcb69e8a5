"""What Serve's gRPC proxy imports. Name `add_to_server` in its `grpc_servicer_functions`."""

import grpc

from foredraft.cluster.proxy.install import install


def add_to_server(servicer: object, server: grpc.Server) -> None:
    """Register the decoder and the health service with Serve's proxy, and guard its HTTP port.

    It is the one function of ours that every proxy of any cluster calls, so it does both.
    """
    install(server)
