"""A reply as OpenAI's completion object, or as its stream of events."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace

from foredraft.cluster.api.choice import join
from foredraft.cluster.api.query import Chunk, Summary
from foredraft.cluster.api.service import Reply
from foredraft.cluster.http.completions.bodies import StreamOptions
from foredraft.cluster.http.completions.choices import ChatChoice, TextChoice, unfold_echo
from foredraft.cluster.http.errors import describe
from foredraft.cluster.http.events import DONE, Json, event
from foredraft.cluster.http.large_json import EncodedArray
from foredraft.cluster.http.own_fields import provenance, speculation_counts
from foredraft.cluster.http.receipts import Receipts
from foredraft.decoding.errors import ForedraftError


class Completion:
    def __init__(
        self, reply: Reply, model: str, new_choice: Callable[[], ChatChoice | TextChoice], receipts: Receipts
    ) -> None:
        self._reply, self._receipts = reply, receipts
        self._choices = [new_choice() for _ in reply.indexes]
        self._endpoint = type(self._choices[0])  # For the names that differ between the two.
        # Every event repeats these, so that even a broken stream can be reproduced.
        self._header = {
            "id": f"{self._endpoint.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            **provenance(reply),
        }

    async def whole(self) -> Json:
        """The completion object, once every choice has ended. Its logprobs are encoded as they come."""
        parts: list[list[Chunk]] = [[] for _ in self._choices]
        logprobs: list[Json] = [{} for _ in self._choices]
        async with aclosing(self._chunks()) as chunks:
            async for chunk in chunks:
                _gather(logprobs[chunk.index], self._choices[chunk.index].logprobs(chunk) or {})
                parts[chunk.index].append(replace(chunk, token_ids=(), origins=(), logprobs=(), echo=None))
        wholes = [join(each) for each in parts]
        summaries = {chunk.index: chunk.summary for chunk in wholes if chunk.summary}
        return self._header | {
            "object": self._endpoint.whole_object,
            "choices": [
                self._choices[chunk.index].whole(chunk)
                | {"logprobs": logprobs[chunk.index] or None}
                | await self._receipts.of(self._reply, chunk)
                for chunk in wholes
            ],
            "usage": self._usage(summaries),
            "speculation": speculation_counts(*summaries.values()),
        }

    async def events(self, options: StreamOptions) -> AsyncGenerator[str, None]:
        """The server-sent events. The one that ends the last choice has the speculation counts of all."""
        header: Json = self._header | {"object": self._endpoint.streamed_object}
        if options.include_usage:
            header["usage"] = None
        summaries: dict[int, Summary] = {}
        tokens = 0
        try:
            async with aclosing(self._chunks()) as chunks:
                async for chunk in chunks:
                    if chunk.summary:
                        summaries[chunk.index] = chunk.summary
                    tokens += len(chunk.token_ids)
                    if options.include_usage and options.continuous_usage_stats:
                        header["usage"] = _counts(self._reply.prompt_tokens, tokens)
                    all_ended = len(summaries) == len(self._choices)
                    for choice in self._choices[chunk.index].streamed(chunk):
                        data = header | {"choices": [choice]}
                        if choice["finish_reason"]:
                            choice.update(await self._receipts.of(self._reply, chunk))
                            if all_ended:
                                data["speculation"] = speculation_counts(*summaries.values())
                        yield event(data)
        except ForedraftError as error:  # The status line is gone, so the error is an event.
            yield event(describe(error).body)
        else:
            if options.include_usage:
                yield event(header | {"choices": [], "usage": self._usage(summaries)})
        yield DONE

    async def _chunks(self) -> AsyncGenerator[Chunk, None]:
        async with aclosing(self._reply.chunks()) as chunks:
            async for chunk in chunks:
                for piece in unfold_echo(chunk):
                    yield piece
                    if chunk.echo:
                        await asyncio.sleep(0)

    def _usage(self, summaries: Mapping[int, Summary]) -> Json:
        usage = _counts(self._reply.prompt_tokens, sum(summary.completion_tokens for summary in summaries.values()))
        # A prompt counts once, and what one choice found only thanks to another was not cached before the call.
        n, cached = self._reply.choices_per_prompt, [summaries[index].cached_tokens for index in sorted(summaries)]
        cached_tokens = sum(min(cached[start : start + n]) for start in range(0, len(cached), n))
        usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        if reasoning_tokens := sum(summary.reasoning_tokens for summary in summaries.values()):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage


def _gather(whole: Json, part: Json) -> None:
    """Add a chunk's logprobs to those of its choice."""
    for name, value in part.items():
        if isinstance(value, list):
            whole.setdefault(name, EncodedArray()).extend(value)
        else:
            whole[name] = value


def _counts(prompt_tokens: int, completion_tokens: int) -> Json:
    total_tokens = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens}
