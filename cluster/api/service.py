"""What both fronts call: a query goes in, and chunks of text come out."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import cached_property

from foredraft.cluster import limits
from foredraft.cluster.api.auditor import Auditor
from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.choice import Choice
from foredraft.cluster.api.intake import Intake
from foredraft.cluster.api.query import Chunk, Query, Resume
from foredraft.cluster.api.receipts import Issued
from foredraft.cluster.api.resumption import check_resumable, request_digest, resumed
from foredraft.cluster.api.source import Reservation, TokenSource
from foredraft.cluster.config import Config
from foredraft.decoding.errors import InvalidRequestError, OverloadedError
from foredraft.decoding.request import Request
from foredraft.text.tokenizer import Tokenizer


class Reply:
    """A checked call. Nothing reaches the engine until its chunks are read, which can be done once."""

    def __init__(self, query: Query, requests: Sequence[Request], tokenizer: Tokenizer, engine: TokenSource) -> None:
        self.seed = requests[0].sampling.seed
        self.fingerprint = engine.info.fingerprint
        self.date = query.input.date if isinstance(query.input, Chat) else None  # If it is pinned or in the prompt.
        self.resumed_choices = frozenset(request.choice for request in requests if request.output)
        self.guarantee = query.speculation.guarantee(engine.info.invariant)
        self.indexes = [request.choice for request in requests]  # Of the choices that will come.
        self.issued: Issued | None = None  # The server's part of a receipt, if one was asked for.
        self.reservation: Reservation | None = None
        self._requests = requests
        self._engine = engine
        self._choices = {request.id: Choice(query, request, tokenizer, self.guarantee) for request in requests}

    @cached_property
    def request_digest(self) -> str:
        return request_digest(self._requests[0])

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """The choices' chunks, interleaved. Closing it cancels the call."""
        logprobs = 0
        async with aclosing(self._engine.generate(self._requests, self.reservation)) as deltas:
            async for delta in deltas:
                chunk = self._choices[delta.request_id].take(delta)
                if chunk.logprobs:
                    _check_logprobs(logprobs := logprobs + sum(1 + len(each.top) for each in chunk.logprobs))
                at_stop_string = chunk.summary is not None and delta.finish is None  # The target cannot see those.
                if at_stop_string:
                    self._engine.complete(delta.request_id)
                if chunk.token_ids or chunk.summary is not None:
                    yield chunk
                await asyncio.sleep(0)  # A pass can bring many deltas, and other streams should not wait for them all.


class Service:
    """One replica's answers to calls, whichever front they came through."""

    def __init__(self, config: Config, tokenizer: Tokenizer, engine: TokenSource) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.engine = engine
        self._intake = Intake(config, tokenizer)
        self._open_tokenize_calls = 0
        self.auditor = Auditor(config.target, tokenizer, self._intake, engine)

    @asynccontextmanager
    async def open(self, query: Query) -> AsyncIterator[Reply]:
        """Check a query and give its reply, unread and with its places kept. So no refusal follows a first byte."""
        with self.engine.reserve(1):  # A full server spends nothing on tokenising.
            reply = await self._prepare(query)
        with self.engine.reserve(len(reply.indexes)) as reply.reservation:
            yield reply

    async def tokenize(self, input: str | Chat) -> list[int]:
        """The ids that this input would have as a prompt."""
        if self._open_tokenize_calls >= limits.MAX_OPEN_TOKENIZE_CALLS:
            raise OverloadedError(f"the limit of {limits.MAX_OPEN_TOKENIZE_CALLS} open calls to Tokenize is reached")
        self._open_tokenize_calls += 1
        try:
            return await self._intake.tokenize(input)
        finally:
            self._open_tokenize_calls -= 1

    async def _prepare(self, query: Query) -> Reply:
        info, query = self.engine.info, self._intake.with_defaults(query)
        if query.resume:
            check_resumable(query, query.resume, info.fingerprint)
        requests = await self._intake.requests(query, info.vocab_size, info.context_length)
        _check_logprobs(sum(map(_logprobs_for_sure, requests)))
        if query.resume:  # Reading the outputs so far can take long enough to hold up other streams.
            reply = await asyncio.to_thread(self._resumed, query, query.resume, requests)
        else:
            reply = Reply(query, requests, self.tokenizer, self.engine)
        if query.receipt:
            reply.issued = await asyncio.to_thread(self.auditor.issue, query, requests[0])
        return reply

    def _resumed(self, query: Query, resume: Resume, requests: Sequence[Request]) -> Reply:
        return Reply(query, resumed(requests, resume, self.engine.info.vocab_size), self.tokenizer, self.engine)


def _logprobs_for_sure(request: Request) -> int:
    """How many logprobs a request gets if it ends at its first chance, stop strings aside."""
    tokens = request.min_tokens if request.end_tokens else request.max_tokens
    return 0 if request.logprobs is None else tokens * (1 + request.logprobs)


def _check_logprobs(count: int) -> None:
    """The rest of a reply is small beside its logprobs."""
    if count > limits.MAX_REPLY_LOGPROBS:
        raise InvalidRequestError(
            f"the reply has {count} logprobs or more, and the limit is {limits.MAX_REPLY_LOGPROBS}: "
            "ask for fewer choices, tokens or alternatives"
        )
