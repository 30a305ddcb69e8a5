"""Mixed requests from many clients against a tiny model, a third of them cancelled at random moments.

PYTHONPATH=tests python benchmarks/soak.py
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from typing import Any

from foredraft.client import AsyncClient
from support import tiny
from support.server import Server

RULES = [{"rule": "rejection"}, {"rule": "top_k", "k": 2}, {"rule": "margin", "delta": 0.5}]
EXTRAS = [{}, {}, {"stop": ["e "]}, {"top_p": 0.8}, {"logprobs": 2}, {"frequency_penalty": 0.5}, {"regex": "[a-z ]+"}]


def make_case(rng: random.Random) -> tuple[list[int], dict[str, Any]]:
    stem = random.Random(rng.randrange(5)).choices(range(2, tiny.VOCAB_SIZE), k=rng.randrange(300))
    options = {"seed": rng.randrange(99), "temperature": rng.choice([0, 0.7, 1]), "max_tokens": rng.randint(1, 120)}
    rule = rng.choice(RULES) if rng.random() < 0.15 else {}
    return [*stem, rng.randrange(2, tiny.VOCAB_SIZE)], options | rng.choice(EXTRAS) | rule


def private_megabytes(server: Server) -> int:
    return sum(process.memory_full_info().uss for process in server.processes()) >> 20


async def soak(server: Server, requests: int, clients: int) -> None:
    rng, counts, memory = random.Random(0), Counter[str](), []
    cases = [make_case(rng) for _ in range(150)]
    expected = [server.client.generate(p, **o, mode="serial" if "rule" in o else "off").token_ids for p, o in cases]
    work = iter(range(requests))

    async def one(client: AsyncClient) -> None:
        number = rng.randrange(len(cases))
        prompt, options = cases[number]
        mode = rng.choice(["auto", "serial", "pipelined"] + ["off"] * ("rule" not in options))
        cancelled = rng.random() < 1 / 3
        # A cancelled request ends at a random token, or at a random time if that comes first.
        most, seconds = (rng.randrange(len(expected[number])), rng.uniform(0, 3)) if cancelled else (999, 120)
        ids: list[int] = []
        try:
            async with asyncio.timeout(seconds), aclosing(client.stream(prompt, **options, mode=mode)) as stream:
                async for reply in stream:
                    ids += reply.token_ids
                    counts["unproposed tokens"] += reply.speculation.unproposed_tokens
                    counts["accepted tokens"] += reply.speculation.accepted_tokens
                    if len(ids) > most:
                        break
        except TimeoutError:
            counts["hung"] += not cancelled
        counts["cancelled" if cancelled else "finished"] += 1
        counts["wrong"] += ids != expected[number][: len(ids) if cancelled else None]

    async def run_client() -> None:
        async with AsyncClient(server.grpc_address, retry_seconds=0) as client:
            for number in work:
                if number % (requests // 10) == 0:
                    memory.append(private_megabytes(server))
                await one(client)

    start = time.monotonic()
    await asyncio.gather(*(run_client() for _ in range(clients)))
    print(f"{requests} requests from {clients} clients in {time.monotonic() - start:.0f} s: {dict(counts)}")
    print("private memory of all processes at each tenth, MB:", [*memory, private_megabytes(server)])
    server.wait_for_load(open_requests=0, running=0, queued=0, target_pages_used=0, drafter_pages_used=0)
    load = server.client.info().load
    print(f"pages and slots are back to zero; restarts: {load.target_restarts + load.drafter_restarts}")
    if counts["wrong"] or counts["hung"]:
        raise SystemExit("the soak failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = tiny.save(tiny.model(), f"{folder}/t"), tiny.save(tiny.blurred(tiny.model()), f"{folder}/d")
        # Too little KV for all clients, so that requests queue and are preempted.
        with Server("--target", target, "--drafter", drafter, "--kv-cache-tokens", 4096) as server:
            asyncio.run(soak(server, arguments.requests, arguments.clients))


if __name__ == "__main__":
    main()
