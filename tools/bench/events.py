"""Reading a stream of OpenAI's completion events, with what llama.cpp and our own server add to them."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ValidationError

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.bench.records import Chunk, Request, Sample
from foredraft.tools.endpoints import complaint


class _Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    text: str | None = None
    delta: _Delta = _Delta()
    finish_reason: str | None = None

    @property
    def said(self) -> str:
        return (self.delta.reasoning_content or self.delta.reasoning or "") + (self.delta.content or self.text or "")


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    completion_tokens: int
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(BaseModel):
    """llama.cpp's."""

    predicted_n: int
    cache_n: int | None = None
    draft_n: int = 0
    draft_n_accepted: int = 0


class _Speculation(BaseModel):
    """Ours."""

    target_passes: int
    drafted_tokens: int
    accepted_tokens: int
    ready_windows: int


class _Event(BaseModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    timings: _Timings | None = None
    speculation: _Speculation | None = None
    error: Any = None


def read_sample(request: Request, lines: Iterable[tuple[float, bytes]], key: str | None = None) -> Sample:
    """The reply in a response's `lines`, each with its seconds since the request was sent. No error shows `key`."""
    sample = Sample(request.prompt.category, request.seed)
    chunked_tokens, finished = 0, False
    for seconds, line in lines:
        name, _, data = line.strip().partition(b":")
        if name != b"data" or data.strip() in (b"", b"[DONE]"):
            continue
        event = _parse(data, key)
        _take_counts(event, sample)
        for choice in event.choices:
            if choice.said:  # An event with the role alone may come before the prompt has been read.
                sample.text += choice.said
                sample.chunks.append(Chunk(seconds, max(1, sample.tokens - chunked_tokens)))
                chunked_tokens += sample.chunks[-1].tokens
            if choice.said or choice.finish_reason:
                sample.seconds = seconds
            finished |= bool(choice.finish_reason)
    if not finished:
        raise ForedraftError("the reply is not a stream of events that ends with a finish_reason")
    if sample.text and not sample.tokens:
        raise ForedraftError("the server reports no usage in a stream, so its tokens cannot be counted")
    return sample


def _parse(data: bytes, key: str | None) -> _Event:
    try:
        event = _Event.model_validate_json(data)
    except ValidationError:
        raise ForedraftError(f"not a completion event: {complaint(data, key)}") from None
    if event.error:
        raise ForedraftError(complaint(data, key))
    return event


def _take_counts(event: _Event, sample: Sample) -> None:
    """Copy the event's counts, which are totals so far. Some servers can put them on every event."""
    if timings := event.timings:
        sample.tokens, sample.cached_tokens = timings.predicted_n, timings.cache_n
        sample.drafted_tokens, sample.accepted_tokens = timings.draft_n, timings.draft_n_accepted
        sample.target_passes = timings.predicted_n - timings.draft_n_accepted  # A pass adds one token of its own.
    if usage := event.usage:
        sample.tokens, sample.prompt_tokens = usage.completion_tokens, usage.prompt_tokens
        if usage.prompt_tokens_details:
            sample.cached_tokens = usage.prompt_tokens_details.cached_tokens
    if counts := event.speculation:
        sample.target_passes, sample.ready_windows = counts.target_passes, counts.ready_windows
        sample.drafted_tokens, sample.accepted_tokens = counts.drafted_tokens, counts.accepted_tokens
