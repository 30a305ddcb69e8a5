"""Timing a reply of our own server."""

import time
from contextlib import aclosing
from typing import Any

from foredraft.client import AsyncClient, Input
from foredraft.decoding.request import SAMPLING_OPTIONS
from foredraft.tools.bench.records import Chunk, Request, Sample
from foredraft.tools.bench.sides import GrpcSide

# Unset, these would fall to the model's generation config.
_NEUTRAL = {name: option.default for name, option in SAMPLING_OPTIONS.items() if option.in_generation_config}


class GrpcDriver:
    def __init__(self, side: GrpcSide) -> None:
        self._side = side
        self._client = AsyncClient(side.address, retry_seconds=0)  # A retry would hide a failure.

    async def measure(self, request: Request) -> Sample:
        prompt = request.prompt
        input: Input = prompt.text if request.raw else [{"role": "user", "content": prompt.text}]
        sample = Sample(prompt.category, request.seed)
        token_ids: list[int] = []
        sent = time.perf_counter()
        async with aclosing(self._client.stream(input, **self._options(request))) as replies:
            async for reply in replies:
                sample.seconds = time.perf_counter() - sent
                sample.text += reply.text
                token_ids += reply.token_ids
                if reply.token_ids:
                    sample.chunks.append(Chunk(sample.seconds, len(reply.token_ids)))
                if reply.finish_reason:
                    sample.prompt_tokens = reply.usage.prompt_tokens
                    sample.cached_tokens = reply.usage.cached_tokens
                    sample.target_passes = reply.speculation.target_passes
                    sample.drafted_tokens = reply.speculation.drafted_tokens
                    sample.accepted_tokens = reply.speculation.accepted_tokens
                    sample.ready_windows = reply.speculation.ready_windows
        sample.token_ids, sample.tokens = token_ids, len(token_ids)
        return sample

    async def close(self) -> None:
        await self._client.close()

    def _options(self, request: Request) -> dict[str, Any]:
        options = {
            **_NEUTRAL,
            "temperature": request.temperature,
            "seed": request.seed,
            "max_tokens": request.max_tokens,
            "ignore_eos": request.ignore_eos,
            "cache_salt": request.cache_salt,
            "mode": self._side.mode,
            "max_draft_tokens": self._side.max_draft_tokens,
        }
        if request.prompt.prediction and self._side.sends_predictions:
            options["prediction"] = request.prompt.prediction
        return options
