"""Carrying out a plan, one side at a time."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

from foredraft.client import ClientError
from foredraft.decoding.errors import ForedraftError
from foredraft.tools.bench.grpc_driver import GrpcDriver
from foredraft.tools.bench.http_driver import HttpDriver
from foredraft.tools.bench.plan import Plan
from foredraft.tools.bench.records import Batch, Request, Round, Sample
from foredraft.tools.bench.sides import GrpcSide, Side
from foredraft.tools.prompts import Prompt
from foredraft.tools.terminal import note
from foredraft.tools.workers import run_workers

_WARM_UP_PROMPT = Prompt("Count from one to twenty in words.")  # Not a measured one, which it would leave in a cache.
_WARM_UP_TOKENS = 16


async def run_plan(plan: Plan, record: Callable[[Batch], None]) -> None:
    """Run every turn. Each is recorded as it ends, so the caller has it however the run ends."""
    async with AsyncExitStack() as stack:
        runners = {}
        for side in plan.sides:
            runners[side.name] = _SideRunner(plan, side)
            stack.push_async_callback(runners[side.name].driver.close)
        for name, runner in runners.items():
            note(f"warming up {name}")
            await runner.warm([replace(plan.request(0, max(plan.temperatures)), prompt=_WARM_UP_PROMPT)])
        turns = plan.turns()
        for done, (round, side) in enumerate(turns, start=1):
            batch = await runners[side.name].take_turn(round)
            record(batch)
            note(
                f"[{done}/{len(turns)}] temperature {round.temperature:g}, {round.concurrency} at once, {side.name}: "
                f"{sum(sample.tokens for sample in batch.samples)} tokens in {batch.seconds:.2f} s"
            )


class _SideRunner:
    def __init__(self, plan: Plan, side: Side) -> None:
        self._plan = plan
        self._name = side.name
        self.driver = GrpcDriver(side) if isinstance(side, GrpcSide) else HttpDriver(side)

    async def take_turn(self, round: Round) -> Batch:
        requests = [self._plan.request(number, round.temperature) for number in round.requests]
        if self._plan.cached_prompts:  # Before each turn, as a server may cache only its latest few prompts.
            await self.warm(requests, round.concurrency)
        started = time.perf_counter()
        samples = await self._closed_loop(requests, round.concurrency)
        return Batch(self._name, round, time.perf_counter() - started, samples)

    async def warm(self, requests: Sequence[Request], clients: int = 1) -> None:
        max_tokens = min(self._plan.max_tokens, _WARM_UP_TOKENS)
        await self._closed_loop([replace(request, max_tokens=max_tokens) for request in requests], clients)

    async def _closed_loop(self, requests: Sequence[Request], clients: int) -> list[Sample]:
        waiting = enumerate(requests)
        samples: dict[int, Sample] = {}

        async def client() -> None:
            for position, request in waiting:
                samples[position] = await self._measure(request)

        await run_workers(clients, client)
        return [samples[position] for position in range(len(requests))]

    async def _measure(self, request: Request) -> Sample:
        try:
            async with asyncio.timeout(self._plan.timeout):
                return await self.driver.measure(request)
        except TimeoutError:
            raise ForedraftError(
                f"side {self._name}: a reply took more than --timeout {self._plan.timeout:g}"
            ) from None
        except (ForedraftError, ClientError) as error:
            raise ForedraftError(f"side {self._name}: {error}") from None
