"""Callers that behave badly, for the tests and the soak."""

import socket

import grpc

from foredraft.protos import decoder_pb2 as pb

# With so small a window, the server's writes block after a few messages that nobody reads.
_SMALL_WINDOW = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1024),
    ("grpc.use_local_subchannel_pool", 1),
]


def narrow_channel(address, aio=False):
    return (grpc.aio if aio else grpc).insecure_channel(address, _SMALL_WINDOW)


def wordy_request(n=8, max_tokens=500):
    """One whose messages are large and many."""
    stopping = {"max_tokens": max_tokens, "ignore_eos": True}
    return pb.GenerateRequest(prompt="the next words", n=n, logprobs=20, stopping=stopping)


def half_sent_body(host, port):
    """A socket on which a request has begun and will never end."""
    connection = socket.create_connection((host, port), timeout=120)
    connection.sendall(b'POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{"prompt":')
    return connection
