"""A reply as OpenAI's completion object, or as its stream of events."""

import json
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from foredraft.cluster.api.query import Summary
from foredraft.cluster.api.service import Reply
from foredraft.cluster.http.choices import ChatChoice, Json, TextChoice
from foredraft.cluster.http.errors import describe
from foredraft.decoding.errors import ForedraftError

_SPECULATION_COUNTS = (
    "target_passes",
    "drafted_tokens",
    "accepted_tokens",
    "relaxed_tokens",
    "unproposed_tokens",
    "ready_windows",
)


class Completion:
    def __init__(self, reply: Reply, model: str, new_choice: Callable[[], ChatChoice | TextChoice]) -> None:
        self._reply = reply
        self._choices = [new_choice() for _ in range(reply.choice_count)]
        self._endpoint = type(self._choices[0])  # For the names that differ between the two.
        # Every event repeats these, so that even a broken stream can be reproduced.
        self._header = {
            "id": f"{self._endpoint.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "seed": reply.seed,
            "system_fingerprint": reply.fingerprint,
            "guarantee": reply.guarantee.name,
        }

    async def whole(self) -> Json:
        """The completion object, once every choice has ended."""
        chunks = await self._reply.collect()
        summaries = [chunk.summary for chunk in chunks if chunk.summary]
        return self._header | {
            "object": self._endpoint.whole_object,
            "choices": [self._choices[chunk.index].whole(chunk) for chunk in chunks],
            "usage": _usage(summaries),
            "speculation": _speculation(summaries),
        }

    async def events(self, include_usage: bool) -> AsyncGenerator[str, None]:
        """The server-sent events. The one that ends the last choice has the speculation counts of all."""
        header: Json = self._header | {"object": self._endpoint.streamed_object}
        if include_usage:
            header["usage"] = None
        summaries: list[Summary] = []
        try:
            async with aclosing(self._reply.chunks()) as chunks:
                async for chunk in chunks:
                    if chunk.summary:
                        summaries.append(chunk.summary)
                    if choice := self._choices[chunk.index].streamed(chunk):
                        all_ended = len(summaries) == self._reply.choice_count
                        totals = {"speculation": _speculation(summaries)} if all_ended else {}
                        yield _event(header | {"choices": [choice]} | totals)
        except ForedraftError as error:  # The status line is gone, so the error is an event.
            yield _event(describe(error).body)
        else:
            if include_usage:
                yield _event(header | {"choices": [], "usage": _usage(summaries)})
        yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    # ASCII only: some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _usage(summaries: Sequence[Summary]) -> Json:
    prompt_tokens = summaries[0].prompt_tokens
    completion_tokens = sum(summary.completion_tokens for summary in summaries)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        # The prompt counts once, and what one choice found only thanks to another was not cached before the call.
        "prompt_tokens_details": {"cached_tokens": min(summary.cached_tokens for summary in summaries)},
    }


def _speculation(summaries: Sequence[Summary]) -> Json:
    return {count: sum(getattr(summary, count) for summary in summaries) for count in _SPECULATION_COUNTS}
