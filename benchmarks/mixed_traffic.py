"""Requests of all kinds on both fronts, each held to the text of the target alone, while the models are disturbed."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import httpx2
import psutil
from watching import FRONTS, MODELS

from foredraft.client import AsyncClient, ClientError
from support import tiny
from support.server import Server

RULES = [{"rule": "rejection"}, {"rule": "top_k", "k": 2}, {"rule": "margin", "delta": 0.5}]
EXTRAS = [{}, {}, {"stop": ["e "]}, {"top_p": 0.8}, {"logprobs": 2}, {"frequency_penalty": 0.5}, {"regex": "[a-z ]+"}]
GRPC_ONLY = {"rule", "regex"}  # HTTP spells these otherwise.
HUNG_SECONDS = 300  # A request may have to outwait a restart of the target.


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    options: dict[str, Any]
    token_ids: list[int]
    text: str


def make_case(server: Server, rng: random.Random, rules: list[dict[str, Any]]) -> Case:
    """Draws a request, and asks the idle server for its reply."""
    stem = random.Random(rng.randrange(5)).choices(range(2, tiny.VOCAB_SIZE), k=rng.randrange(300))
    prompt = [*stem, rng.randrange(2, tiny.VOCAB_SIZE)]
    options = {"seed": rng.randrange(99), "temperature": rng.choice([0, 0.7, 1]), "max_tokens": rng.randint(1, 120)}
    rule = rng.choice(rules) if rules and rng.random() < 0.15 else {}
    options |= rng.choice(EXTRAS) | rule
    reply = server.client.generate(prompt, **options, mode="serial" if rule else "off")
    return Case(prompt, options, list(reply.token_ids), reply.text)


class Traffic:
    def __init__(self, server: Server, with_faults: bool) -> None:
        self.server, self.rng, self.counts = server, random.Random(0), Counter[str]()
        self.longest_seconds = 0.0  # That a request took, since the last row of the report.
        # Under the other rules a text depends on the proposals, so a lost drafter may rightly change it.
        self.cases = [make_case(server, self.rng, [] if with_faults else RULES) for _ in range(150)]

    async def run_client(self, until: float) -> None:
        grpc = AsyncClient(self.server.grpc_address, retry_seconds=0)
        async with grpc, httpx2.AsyncClient(base_url=self.server.http_url, timeout=None) as http:
            while time.monotonic() < until:
                case = self.rng.choice(self.cases)
                mode = self.rng.choice(["auto", "serial", "pipelined"] + ["off"] * ("rule" not in case.options))
                if self.rng.random() < 1 / 3 and not GRPC_ONLY & case.options.keys():
                    await self._follow(self._characters(http, case, mode), list(case.text), f"HTTP, {mode}, {case}")
                else:
                    await self._follow(self._token_ids(grpc, case, mode), case.token_ids, f"gRPC, {mode}, {case}")

    async def _follow(self, stream: AsyncIterator[list[Any]], expected: list[Any], request: str) -> None:
        """Reads a stream and counts its outcome. One in three is cancelled, at a random length or time."""
        cancelled = self.rng.random() < 1 / 3
        most = self.rng.randint(0, len(expected)) if cancelled else len(expected)
        received: list[Any] = []
        began = last_piece = time.monotonic()
        try:
            async with asyncio.timeout(self.rng.uniform(0, 3) if cancelled else HUNG_SECONDS), aclosing(stream):
                async for piece in stream:
                    received += piece
                    last_piece = time.monotonic()
                    if len(received) > most:
                        break
        except TimeoutError:
            if not cancelled:
                silence = time.monotonic() - last_piece
                self._blame("hung", request, f"it had {len(received)} of {len(expected)}, the last {silence:.0f} s ago")
                return
        except ClientError as error:
            self._blame("failed", request, str(error))
            return
        self.counts["cancelled" if cancelled else "finished"] += 1
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
        if received != (expected[: len(received)] if cancelled else expected):
            self._blame("wrong", request, f"it got {received}")

    def _blame(self, outcome: str, request: str, evidence: str) -> None:
        self.counts[outcome] += 1
        print(f"{outcome}: {evidence}. The request: {request}", flush=True)

    async def _token_ids(self, client: AsyncClient, case: Case, mode: str) -> AsyncIterator[list[int]]:
        async with aclosing(client.stream(case.prompt, **case.options, mode=mode)) as stream:
            async for reply in stream:
                self.counts["accepted drafts"] += reply.speculation.accepted_tokens
                yield list(reply.token_ids)

    async def _characters(self, client: httpx2.AsyncClient, case: Case, mode: str) -> AsyncIterator[list[str]]:
        self.counts["over HTTP"] += 1
        body = case.options | {"prompt": case.prompt, "stream": True, "speculation": {"mode": mode}}
        async with client.stream("POST", "/v1/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise ClientError(event["error"]["message"])
                    yield list(event["choices"][0]["text"])

    async def disturb(self, until: float, interval: float) -> None:
        """Suspends a model for up to 3 s, and at every other turn kills one.

        The drafter is killed in the first half and the target in the second, so that each has time to show a leak.
        """
        halfway = (time.monotonic() + until) / 2
        while time.monotonic() + 2 * interval < until:
            await asyncio.sleep(interval)
            if actor := self.server.actor(name := self.rng.choice(MODELS)):
                actor.suspend()
                await asyncio.sleep(self.rng.uniform(0, 3))
                actor.resume()
                self.counts[f"{name} suspended"] += 1
            await asyncio.sleep(interval)
            if actor := self.server.actor(name := "DrafterActor" if time.monotonic() < halfway else "TargetActor"):
                actor.kill()
                self.counts[f"{name} killed"] += 1

    async def report(self, seconds: float) -> None:
        """Prints the slowest request's time and the processes' memory at each tenth of the run."""
        columns = ("minute", "requests", "slowest, s", *FRONTS, *MODELS, "all processes, MB")
        print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
        for tenth in range(1, 11):
            await asyncio.sleep(seconds / 10)
            sizes = {process: _anonymous_megabytes(process) for process in self.server.processes()}
            actors = [sizes.get(self.server.actor(name), 0) for name in (*FRONTS, *MODELS)]
            requests = self.counts["finished"] + self.counts["cancelled"]
            row = (f"{tenth * seconds / 600:g}", requests, round(self.longest_seconds), *actors, sum(sizes.values()))
            self.longest_seconds = 0
            print("| " + " | ".join(map(str, row)) + " |", flush=True)


def _anonymous_megabytes(process: psutil.Process) -> int:
    """What no file backs. The unique set would jump by torch's libraries whenever the other model is down."""
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_info()
        return (memory.rss - memory.shared) >> 20
    return 0


async def run(server: Server, seconds: float, clients: int, fault_seconds: float | None) -> Counter[str]:
    traffic = Traffic(server, with_faults=fault_seconds is not None)
    until = time.monotonic() + seconds
    faults = [traffic.disturb(until, fault_seconds)] if fault_seconds else []
    await asyncio.gather(traffic.report(seconds), *faults, *(traffic.run_client(until) for _ in range(clients)))
    return traffic.counts
