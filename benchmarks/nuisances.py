"""What one caller can do to a server that others use: the soak runs each of these beside a steady stream.

Each prepares itself, and returns a function that does the deed and says what came of it.
"""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import grpc
import httpx2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from foredraft.cluster import limits
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from support.callers import half_sent_body, narrow_channel, wordy_request
from support.server import Server

Deed = Callable[[Server], str]
WORDS = "the small model guesses the next words "
HI = [{"role": "user", "content": "hi"}]


def post(**fields: Any) -> Deed:
    path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
    body = json.dumps({"max_tokens": 1} | fields, ensure_ascii=False, separators=(",", ":")).encode()

    def deed(server: Server) -> str:
        response = httpx2.post(server.http_url + path, content=body, timeout=900)
        said = f"{len(response.content):,} bytes" if response.is_success else response.json()["error"]["message"][:90]
        return f"{response.status_code}, {said}"

    return deed


def call(request: Any, method: str = "Generate") -> Deed:
    wire = request.SerializeToString()

    def deed(server: Server) -> str:
        with grpc.insecure_channel(server.grpc_address, [("grpc.max_receive_message_length", -1)]) as channel:
            try:
                return f"OK, {len(channel.unary_unary(f'/foredraft.v1.Decoder/{method}')(wire, timeout=900)):,} bytes"
            except grpc.RpcError as error:
                return f"{error.code().name}, {error.details()[:90]}"

    return deed


def tools(count: int, **schema: Any) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"city": schema or {"type": "string", "description": WORDS}}}
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters}} for n in range(count)]


def still_answers(server: Server) -> str:
    with grpc.insecure_channel(server.grpc_address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest(), timeout=5).status == HealthCheckResponse.SERVING
    assert server.client.generate("x", max_tokens=1).token_ids and post(prompt="x")(server).startswith("200")
    return "health and both fronts answer"


def many_watches(server: Server) -> str:
    async def hold() -> str:
        async with grpc.aio.insecure_channel(server.grpc_address) as channel:
            watches = []
            while len(watches) < limits.MAX_WATCHES + 500:
                watches += [HealthStub(channel).Watch(HealthCheckRequest()) for _ in range(100)]
                await asyncio.gather(*(watch.read() for watch in watches[-100:]))
            return await asyncio.to_thread(still_answers, server)

    return asyncio.run(hold())


def many_half_sent_bodies(server: Server) -> str:
    with ExitStack() as stack:
        for _ in range(3000):
            stack.enter_context(half_sent_body(server.host, server.http_port))
        return still_answers(server)


async def abandon_streams(server: Server, count: int, at_once: int = 20) -> tuple[Counter[str], float]:
    """Leave `count` long streams, half of them with the reader behind. Returns how, and when the last was left."""
    rng, ways, slots = random.Random(0), Counter[str](), asyncio.Semaphore(at_once)
    request = wordy_request(n=1, max_tokens=100_000)
    body = json.dumps({"prompt": "x", "max_tokens": 100_000, "ignore_eos": True, "logprobs": 20, "stream": True})

    async def over_grpc(behind: bool, times_out: bool) -> None:
        async with narrow_channel(server.grpc_address, aio=True) as channel:
            stream = DecoderStub(channel).GenerateStream(request, timeout=1.5 if times_out else None)
            with suppress(grpc.RpcError):
                await stream.read()
                if behind:
                    await asyncio.sleep(1.6)
                while times_out and await stream.read():
                    pass
            stream.cancel()

    async def over_http(behind: bool) -> None:
        reader, writer = await asyncio.open_connection(server.host, server.http_port, limit=1024)
        writer.write(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        await reader.readuntil(b"data: ")
        if behind:
            await asyncio.sleep(1.6)
        writer.close()

    async def one(behind: bool) -> None:
        way = rng.choice(["gRPC cancelled", "gRPC timed out", "HTTP closed"])
        async with slots:
            await (over_http(behind) if "HTTP" in way else over_grpc(behind, "timed" in way))
        ways[way] += 1

    await asyncio.gather(*(one(behind=number % 2 == 0) for number in range(count)))
    return ways, time.time()


def legal() -> dict[str, Callable[[], Deed]]:
    wordy = {"n": 127, "max_tokens": 300, "ignore_eos": True}
    return {
        "more watches than the limit": lambda: many_watches,
        "3,000 half-sent bodies": lambda: many_half_sent_bodies,
        "readers that fall behind and leave": lambda: lambda server: str(asyncio.run(abandon_streams(server, 40))[0]),
        "127 choices with 20 logprobs, HTTP": lambda: post(messages=HI, logprobs=True, top_logprobs=20, **wordy),
        "the same, gRPC": lambda: call(wordy_request(n=127, max_tokens=300)),
        "a prompt of 100 kB": lambda: post(prompt=WORDS * 2500),
        "128 choices of such a prompt": lambda: post(prompt=WORDS * 2500, n=128, max_tokens=8, repetition_penalty=2),
        "a schema of 1,000 optional properties": lambda: post(
            prompt="x", max_tokens=50, response_format=_schema(properties={f"p{n}": {} for n in range(1000)})
        ),
        "128 choices with a prediction of 60 kB": lambda: post(
            prompt="x", n=128, max_tokens=8, prediction=_predict(1500)
        ),
        "the most messages": lambda: post(messages=[{"role": "user", "content": ""}] * limits.MAX_CHAT_MESSAGES),
        "100 tools, one required": lambda: post(messages=HI, tools=tools(100), tool_choice="required"),
        "Tokenize of 4 million characters": lambda: call(pb.TokenizeRequest(prompt=WORDS * 100_000), "Tokenize"),
    }


def refused() -> dict[str, Callable[[], Deed]]:
    return {
        "body": lambda: post(prompt="x" * limits.MAX_MESSAGE_BYTES),
        "gRPC message": lambda: call(pb.GenerateRequest(prompt="x" * limits.MAX_MESSAGE_BYTES)),
        "characters": lambda: post(prompt="x" * (limits.MAX_PROMPT_CHARS + 1)),
        "2.7 million CJK characters": lambda: post(prompt="語文" * 1_350_000),
        "context, as text": lambda: post(prompt="q z " * 200_000),
        "context, as ids": lambda: post(prompt=[5] * 3_000_000),
        "context, as ids over gRPC": lambda: call(pb.GenerateRequest(tokens={"ids": [5] * 8_000_000})),
        "messages": lambda: post(messages=HI * 200_000),
        "messages, gRPC": lambda: call(pb.GenerateRequest(chat={"messages": [{"role": "user"}] * 900_000})),
        "tools": lambda: post(messages=HI, tools=tools(30_000)),
        "an enum of 2 million numbers": lambda: post(messages=HI, tools=tools(1, enum=[1] * 2_000_000)),
        "600,000 unknown fields": lambda: post(prompt="x", **{f"k{n}": 1 for n in range(600_000)}),
        "stop": lambda: post(prompt="x", stop=["a"] * 1_500_000),
        "stop_token_ids": lambda: post(prompt="x", stop_token_ids=[1] * 3_000_000),
        "logit_bias": lambda: post(prompt="x", logit_bias={str(n): 1 for n in range(600_000)}),
        "prediction": lambda: post(prompt="x", prediction=_predict(100_000)),
        "cache_salt": lambda: post(prompt="x", cache_salt="x" * 4_000_000),
        "schema": lambda: post(prompt="x", response_format=_schema(enum=list(range(900_000)))),
        "regex": lambda: post(prompt="x", response_format={"type": "regex", "regex": "a" * 4_000_000}),
        "n": lambda: post(prompt="x", n=10**9),
        "logprobs of a reply": lambda: post(prompt="x", n=128, max_tokens=100_000, logprobs=20, ignore_eos=True),
    }


def _predict(repeats: int) -> dict[str, str]:
    return {"type": "content", "content": WORDS * repeats}


def _schema(**definition: Any) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"schema": {"type": "object"} | definition}}
