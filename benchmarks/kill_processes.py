"""Kill each of an embedded server's processes in turn, under an open stream, and report what its users see.

PYTHONPATH=tests python benchmarks/kill_processes.py [PROCESS ...]
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from foredraft.client import Client, ClientError
from support import tiny
from support.server import Server

ACTORS = ["DrafterActor", "TargetActor", "ServeController", "ProxyActor", "ServeReplica"]
VITAL = ["raylet", "gcs_server"]
OPTIONS = {"seed": 1, "max_tokens": 400, "ignore_eos": True}
CALL_SECONDS, GIVE_UP_SECONDS = 5, 180


def says_serving(server: Server) -> bool:
    with grpc.insecure_channel(server.grpc_address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        try:
            answer = HealthStub(channel).Check(HealthCheckRequest(), timeout=CALL_SECONDS)
        except grpc.RpcError:
            return False
    return answer.status == HealthCheckResponse.SERVING


def answers(server: Server) -> bool:
    try:
        body = {"prompt": "x", "max_tokens": 1}
        return httpx2.post(f"{server.http_url}/v1/completions", json=body, timeout=CALL_SECONDS).is_success
    except httpx2.HTTPError:
        return False


def try_killing(server: Server, name: str) -> str:
    """A row of the table. Health is untrue if it says SERVING both before and after a call that fails."""
    lines_before = len(server.output.splitlines())
    process = server.actor(name) or next(each for each in server.processes() if each.name() == name)
    with Client(server.grpc_address, retry_seconds=45) as client, ThreadPoolExecutor(1) as pool:
        expected = client.generate("x", **OPTIONS).token_ids
        stream = client.stream("x", **OPTIONS)
        first = next(stream).token_ids
        process.kill()
        killed, untrue = time.monotonic(), 0
        rest = pool.submit(lambda: [token for reply in stream for token in reply.token_ids])
        outcome = "hangs"
        while (seconds := time.monotonic() - killed) < GIVE_UP_SECONDS:
            if server.process.poll() is not None:
                outcome = f"exits with {server.process.returncode}"
                break
            healthy = says_serving(server)
            untrue += healthy and not answers(server) and says_serving(server)
            is_back = seconds > 2 and name in ACTORS and server.actor(name)
            if healthy and is_back and client.info().load.drafter_ready:
                outcome = "recovers"
                break
            time.sleep(0.25)
        try:
            stream_ends = "whole" if first + rest.result() == expected else "CHANGED"
        except ClientError as error:
            stream_ends = type(error).__name__
    time.sleep(3)  # For the warnings.
    said = "; ".join(server.output.splitlines()[lines_before:])
    return f"| {name} | {outcome} | {seconds:.0f} | {untrue} | {stream_ends} | {said} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("processes", nargs="*", default=ACTORS + VITAL)
    waiting = parser.parse_args().processes
    print("| killed | the server | after, s | untrue health checks | the open stream | it says |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = tiny.save(tiny.model(), f"{folder}/t"), tiny.save(tiny.blurred(tiny.model()), f"{folder}/d")
        while waiting:
            with Server("--target", target, "--drafter", drafter) as server:
                while waiting and server.process.poll() is None:
                    print(try_killing(server, waiting.pop(0)), flush=True)


if __name__ == "__main__":
    main()
