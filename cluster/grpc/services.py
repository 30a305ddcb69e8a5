"""What Serve's gRPC proxy imports. Name `add_to_server` in its `grpc_servicer_functions`."""

import grpc
from grpc_health.v1 import health_pb2

from foredraft.cluster.grpc.status import keep_aborts_out_of_the_log
from foredraft.protos import decoder_pb2

DECODER = decoder_pb2.DESCRIPTOR.services_by_name["Decoder"]
HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]


def add_to_server(servicer: object, server: grpc.Server) -> None:
    """Register the decoder and the health service with Serve's proxy.

    Unlike the generated function, it passes a request on to the replica as bytes. That spares the proxy a parse, and a
    malformed message gets INVALID_ARGUMENT rather than UNKNOWN.
    """
    keep_aborts_out_of_the_log()
    for service in (DECODER, HEALTH):
        handlers: dict[str, grpc.RpcMethodHandler] = {}
        for method in service.methods:
            behavior = getattr(servicer, method.name)
            if method.server_streaming:
                handlers[method.name] = grpc.unary_stream_rpc_method_handler(behavior)
            else:
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(behavior)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
