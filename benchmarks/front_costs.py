"""The CPU time that the proxy and the replica spend on a token and on a request, beside another checkout's.

    PYTHONPATH=tests python benchmarks/front_costs.py OTHER

OTHER is a folder that holds the other checkout as `foredraft`. Both serve a tiny model, so that the fronts are what is
measured. They take turns, and each figure is the median of its turns.
"""

import argparse
import asyncio
import contextlib
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import aiohttp
from replica_costs import cpu_seconds

from foredraft.client import AsyncClient
from support import tiny
from support.server import Server

STREAMS, TOKENS, REQUESTS = 64, 200, 640
OPTIONS = {"ignore_eos": True, "temperature": 1.0}


@contextlib.asynccontextmanager
async def over_grpc(server):
    """Gives a function that makes one call, and returns how many tokens came."""

    async def call(seed, tokens):
        if tokens == 1:
            return len((await client.generate("Once", seed=seed, max_tokens=1, **OPTIONS)).token_ids)
        return sum(
            [len(each.token_ids) async for each in client.stream("Once", seed=seed, max_tokens=tokens, **OPTIONS)]
        )

    async with AsyncClient(server.grpc_address, retry_seconds=0) as client:
        yield call


@contextlib.asynccontextmanager
async def over_http(server):
    async def call(seed, tokens):
        body = {"prompt": "Once", "seed": seed, "max_tokens": tokens, "stream": tokens > 1, **OPTIONS}
        async with session.post("/v1/completions", json=body) as response:
            assert response.status == 200 and b'"finish_reason":"length"' in await response.read()
        return tokens

    async with aiohttp.ClientSession(server.http_url) as session:
        yield call


async def load(front, server, callers, calls, tokens):
    """Return how many tokens came."""

    async def caller(first):
        return sum([await call(seed, tokens) for seed in range(first, calls, callers)])

    async with front(server) as call:
        return sum(await asyncio.gather(*map(caller, range(callers))))


LOADS = {
    f"a token, {STREAMS} streams": (STREAMS, STREAMS, TOKENS),
    f"a one-token request, {STREAMS} at once": (STREAMS, REQUESTS, 1),
    "a one-token request, alone": (1, REQUESTS // 4, 1),
}


def measure(front, server, shape):
    """Return the proxy's and the replica's CPU milliseconds for each token, and the tokens a second."""
    before, began = cpu_seconds(server), time.perf_counter()
    tokens = asyncio.run(load(front, server, *shape))
    seconds, spent = time.perf_counter() - began, cpu_seconds(server) - before
    return 1000 * spent["proxy"] / tokens, 1000 * spent["replica"] / tokens, tokens / seconds


def compare(servers, turns):
    for front in (over_grpc, over_http):
        for name, shape in LOADS.items():
            results = defaultdict(list)
            for _ in range(1 + turns):  # The first warms up.
                for side, server in servers.items():
                    results[side].append(measure(front, server, shape))
            print(f"{front.__name__.replace('_', ' ')}, {name}")
            totals = {}
            for side, (_, *taken) in results.items():
                proxy, replica, rate = map(median, zip(*taken, strict=True))
                totals[side] = proxy + replica
                print(f"  {side:6} proxy {proxy:.3f} ms, replica {replica:.3f} ms, {rate:.0f} tokens/s")
            print(f"  this / other: {totals['this'] / totals['other']:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--target", tiny.save(tiny.model(), Path(folder)), "--drafter", "none", "--max-running", STREAMS)
        with Server(*flags) as this, Server(*flags, environment={"PYTHONPATH": str(arguments.other)}) as other:
            compare({"this": this, "other": other}, arguments.turns)


if __name__ == "__main__":
    main()
