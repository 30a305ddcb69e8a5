"""A server's host that vanishes. The server is a bare gRPC one, whose settings are those of Serve's proxy."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from foredraft.client import AsyncClient, Client, UnavailableError
from foredraft.cluster.proxy.grpc_calls import DECODER
from support.network import Network

SILENT_SERVER = """
import sys, threading, grpc
from concurrent.futures import ThreadPoolExecutor

def never_answer(request, context):
    print(flush=True)
    threading.Event().wait()

server = grpc.server(ThreadPoolExecutor(8))
handlers = dict.fromkeys(("Generate", "GenerateStream"), grpc.unary_stream_rpc_method_handler(never_answer))
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(sys.argv[1], handlers)])
server.add_insecure_port("0.0.0.0:9000")
server.start()
print(flush=True)
server.wait_for_termination()
"""


def generate(address):
    with Client(address, retry_seconds=0, timeout=120) as client:
        client.generate("x")


def stream_on_a_loop(address):
    async def read():
        async with AsyncClient(address, retry_seconds=0, timeout=120) as client:
            await anext(client.stream("x"))

    asyncio.run(read())


def test_both_clients_wait_for_a_silent_server_but_not_for_a_vanished_one():
    with Network() as network, ThreadPoolExecutor() as pool:
        host = network.add_host("head")
        with host.running(sys.executable, "-c", SILENT_SERVER, DECODER.full_name) as server:
            server.stdout.readline()
            calls = [pool.submit(call, f"{host.address}:9000") for call in (generate, stream_on_a_loop)]
            assert [server.stdout.readline() for _ in calls] == [b"\n"] * 2
            time.sleep(30)  # Longer than it takes to give up on a host.
            assert not any(call.done() for call in calls)
            with network.cut_off(host):
                cut = time.monotonic()
                for call in calls:
                    with pytest.raises(UnavailableError):
                        call.result()
    print(f"\nthe clients noticed a vanished host after {time.monotonic() - cut:.0f} s")
