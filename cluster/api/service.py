"""What both fronts call: a query goes in, and chunks of text come out."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import cached_property

from foredraft.cluster.api.auditor import Auditor
from foredraft.cluster.api.choice import Choice, join
from foredraft.cluster.api.intake import Intake
from foredraft.cluster.api.query import Chat, Chunk, Query, Resume
from foredraft.cluster.api.receipts import Issued
from foredraft.cluster.api.resumption import check_resumable, request_digest, resumed
from foredraft.cluster.api.source import TokenSource
from foredraft.cluster.config import Config
from foredraft.decoding.request import Request
from foredraft.text.tokenizer import Tokenizer


class Reply:
    """A checked call. Nothing reaches the engine until its chunks are read, which can be done once."""

    def __init__(self, query: Query, requests: Sequence[Request], tokenizer: Tokenizer, engine: TokenSource) -> None:
        self.seed = requests[0].sampling.seed
        self.fingerprint = engine.info.fingerprint
        self.resumed_choices = frozenset(request.choice for request in requests if request.output)
        self.guarantee = query.speculation.guarantee(engine.info.invariant)
        self.choice_count = len(requests)
        self.issued: Issued | None = None  # The server's part of a receipt, if one was asked for.
        self._requests = requests
        self._engine = engine
        self._choices = {request.id: Choice(query, request, tokenizer, self.guarantee) for request in requests}

    @cached_property
    def request_digest(self) -> str:
        return request_digest(self._requests[0])

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """The choices' chunks, interleaved. Closing it cancels the call."""
        async with aclosing(self._engine.generate(self._requests)) as deltas:
            async for delta in deltas:
                chunk = self._choices[delta.request_id].take(delta)
                at_stop_string = chunk.summary is not None and delta.finish is None  # The target cannot see those.
                if at_stop_string:
                    self._engine.complete(delta.request_id)
                if chunk.token_ids or chunk.summary is not None:
                    yield chunk

    async def collect(self) -> list[Chunk]:
        """One whole chunk for each choice, in order."""
        by_choice: dict[int, list[Chunk]] = {request.choice: [] for request in self._requests}
        async with aclosing(self.chunks()) as chunks:
            async for chunk in chunks:
                by_choice[chunk.index].append(chunk)
        return [join(chunks) for chunks in by_choice.values()]


class Service:
    """One replica's answers to calls, whichever front they came through."""

    def __init__(self, config: Config, tokenizer: Tokenizer, engine: TokenSource) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.engine = engine
        self._intake = Intake(config, tokenizer)
        self.auditor = Auditor(config.target, tokenizer, self._intake, engine)

    async def open(self, query: Query) -> Reply:
        """Check a query and return its reply, unread. So a refusal comes before anything is streamed."""
        self.engine.check_room(1)  # A full server spends nothing on tokenising.
        info = self.engine.info
        if query.resume:
            check_resumable(query, query.resume, info.fingerprint)
        requests = await self._intake.requests(query, info.vocab_size, info.context_length)
        if query.resume:  # Reading the outputs so far can take long enough to hold up other streams.
            reply = await asyncio.to_thread(self._resumed, query, query.resume, requests)
        else:
            reply = Reply(query, requests, self.tokenizer, self.engine)
        if query.receipt:
            reply.issued = await asyncio.to_thread(self.auditor.issue, requests[0])
        self.engine.check_room(reply.choice_count)
        return reply

    async def tokenize(self, input: str | Chat) -> list[int]:
        """The ids that this input would have as a prompt."""
        return await self._intake.tokenize(input)

    def _resumed(self, query: Query, resume: Resume, requests: Sequence[Request]) -> Reply:
        return Reply(query, resumed(requests, resume, self.engine.info.vocab_size), self.tokenizer, self.engine)
