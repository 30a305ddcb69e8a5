"""What both fronts call: a query goes in, and chunks of text come out."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from foredraft.cluster import limits
from foredraft.cluster.api.auditor import Auditor
from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.checks import check_count, check_token_ids
from foredraft.cluster.api.choice import Choice
from foredraft.cluster.api.intake import Intake
from foredraft.cluster.api.memory import ReplyMemory
from foredraft.cluster.api.offload import run_in
from foredraft.cluster.api.prompt_lists import check_prompt_list, further_queries, naming_prompt, prompts_of
from foredraft.cluster.api.query import Chunk, Echo, Query, Resume
from foredraft.cluster.api.receipts import Issued
from foredraft.cluster.api.resumption import check_expected, check_resumable, request_digest, resumed
from foredraft.cluster.api.scoring import check_echo, echo_prompts, echoed_logprobs
from foredraft.cluster.api.signing import Signer, read_signing_keys
from foredraft.cluster.api.source import Reservation, TokenSource
from foredraft.cluster.config import NO_DRAFTER, Config
from foredraft.decoding.errors import InvalidRequestError, OverloadedError
from foredraft.decoding.output import Delta, Finish, Stats
from foredraft.decoding.request import Mode, Request
from foredraft.text.spelling import spell_out
from foredraft.text.tokenizer import Tokenizer


class Reply:
    """A checked call. Nothing reaches the engine until its chunks are read, which can be done once."""

    def __init__(
        self, query: Query, requests: Sequence[Request], tokenizer: Tokenizer, engine: TokenSource, memory: ReplyMemory
    ) -> None:
        """`requests` has the choices of each prompt in turn, or those of one prompt that are left to resume."""
        self.seed = requests[0].sampling.seed
        self.fingerprint = engine.info.fingerprint
        self.date = query.input.date if isinstance(query.input, Chat) else None  # If it is pinned or in the prompt.
        self.resumed_choices = frozenset(request.choice for request in requests if request.output)
        self.guarantee = query.speculation.guarantee(engine.info.invariant)
        self.choices_per_prompt = query.n or 1
        # The indexes of the choices that will come.
        self.indexes = list(range(len(requests))) if query.more_prompts else [request.choice for request in requests]
        self._index_of = {request.id: index for request, index in zip(requests, self.indexes, strict=True)}
        self._first_requests = requests[:: self.choices_per_prompt]  # One for each prompt.
        self.prompt_tokens = sum(len(request.prompt) for request in self._first_requests)
        self.issued: Issued | None = None  # The server's part of a receipt, if one was asked for.
        self.reservation: Reservation | None = None
        self._query = query
        self.requests = requests
        self._tokenizer = tokenizer
        self._engine = engine
        self._memory = memory
        self._choices = {request.id: Choice(query, request, tokenizer, self.guarantee) for request in requests}

    @cached_property
    def request_digest(self) -> str:
        return request_digest(self.requests[0])

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """The choices' chunks, interleaved. Closing it cancels the call."""
        echoes = await self._echoes() if self._query.echo else {}
        logprobs = sum(map(echoed_logprobs, self.requests)) if self._query.echo else 0
        is_scored = logprobs > 0
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                if is_scored:  # What the reply found in the cache, the scoring has just computed.
                    delta = replace(delta, stats=replace(delta.stats, cached_tokens=0))
                choice = self._choices[delta.request_id]
                chunk = choice.take(delta)
                if chunk.summary:
                    self._memory.remember(self._query.cache_salt, choice.request.prompt, choice.output)
                if chunk.logprobs:
                    _check_logprobs(logprobs := logprobs + sum(1 + len(each.top) for each in chunk.logprobs))
                at_stop_string = chunk.summary is not None and delta.finish is None  # The target cannot see those.
                if at_stop_string:
                    self._engine.complete(delta.request_id)
                if chunk.token_ids or chunk.summary is not None:
                    index = self._index_of[delta.request_id]
                    is_as_taken = index == chunk.index and index not in echoes
                    yield chunk if is_as_taken else replace(chunk, index=index, echo=echoes.pop(index, None))
                await asyncio.sleep(0)  # A pass can bring many deltas, and other streams should not wait for them all.

    def _deltas(self) -> AsyncGenerator[Delta, None]:
        if self._query.max_tokens == 0:
            return _ending_at_once(self.requests)
        return self._engine.generate(self.requests, self.reservation)

    async def _echoes(self) -> dict[int, Echo]:
        """The echo of each choice, by its index. One that is resumed had its echo with its first token."""
        due = [index for index in self.indexes if index not in self.resumed_choices]
        if not due:
            return {}
        inputs = zip(prompts_of(self._query), self._first_requests, strict=True)
        of_prompts = await echo_prompts(list(inputs), self._tokenizer, self._engine)
        return {index: of_prompts[index // self.choices_per_prompt] for index in due}


async def _ending_at_once(requests: Sequence[Request]) -> AsyncGenerator[Delta, None]:
    for request in requests:
        yield Delta(request.id, (), Stats(), Finish.LENGTH)


class Service:
    """One replica's answers to calls, whichever front they came through."""

    def __init__(
        self, config: Config, tokenizer: Tokenizer, engine: TokenSource, drafter_tokenizer: Tokenizer | None = None
    ) -> None:
        """`drafter_tokenizer` is given only if its tokens are not the target's."""
        self.config = config
        self.tokenizer = tokenizer
        self.engine = engine
        self._intake = Intake(config, tokenizer, drafter_tokenizer)
        self.signer = Signer(Path(config.signing_key_file), read_signing_keys) if config.signing_key_file else None
        self._memory = ReplyMemory()
        self._open_tokenize_calls = 0
        self._detokenize_pool = ThreadPoolExecutor(1, "detokenize")  # It holds the GIL, so more would be no faster.
        self.auditor = Auditor(config, tokenizer, self._intake, engine)

    @property
    def public_keys(self) -> list[bytes]:
        """The key that signs receipts, and then those that did."""
        return self.signer.content.public if self.signer else []

    @asynccontextmanager
    async def open(self, query: Query) -> AsyncIterator[Reply]:
        """Check a query and give its reply, unread and with its places kept. So no refusal follows a first byte."""
        with self.engine.reserve(1):  # A full server spends nothing on tokenising.
            reply = await self._prepare(query)
        if query.resume and query.receipt and self.signer:
            await self.auditor.check_resumed(reply.requests, query.resume)
        with self.engine.reserve(len(reply.indexes)) as reply.reservation:
            yield reply

    async def tokenize(self, input: str | Chat) -> list[int]:
        """The ids that this input would have as a prompt."""
        with self._tokenizer_call():
            return await self._intake.tokenize(input)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        """The prompt that these ids spell, special tokens included."""

        def spell() -> str:
            check_token_ids("tokens", tokens, self.engine.info.vocab_size)
            size = sum(len(self.tokenizer.token_bytes(token)) for token in tokens)
            check_count("the text", size, "bytes", limits.MAX_PROMPT_CHARS)
            return spell_out(self.tokenizer, tokens)

        with self._tokenizer_call():
            return await run_in(self._detokenize_pool, spell)

    @contextmanager
    def _tokenizer_call(self) -> Iterator[None]:
        if self._open_tokenize_calls >= limits.MAX_OPEN_TOKENIZE_CALLS:
            raise OverloadedError(f"the limit of {limits.MAX_OPEN_TOKENIZE_CALLS} open calls to Tokenize is reached")
        self._open_tokenize_calls += 1
        try:
            yield
        finally:
            self._open_tokenize_calls -= 1

    async def _prepare(self, query: Query) -> Reply:
        info, query = self.engine.info, self._intake.with_defaults(query)
        check_expected(query.expected_fingerprint, info)
        check_echo(query)
        check_prompt_list(query, self.config.max_choices)
        if query.resume:
            check_resumable(query, query.resume, info)
        requests = await self._requests(query)
        echoed = sum(map(echoed_logprobs, requests)) if query.echo else 0
        check_count("the echo", echoed, "logprobs", limits.MAX_ECHOED_LOGPROBS)
        _check_logprobs(echoed + sum(map(_logprobs_for_sure, requests)))
        if query.resume:  # Reading the outputs so far can take long enough to hold up other streams.
            reply = await asyncio.to_thread(self._resumed, query, query.resume, requests)
        else:
            reply = Reply(query, requests, self.tokenizer, self.engine, self._memory)
        if query.receipt:
            reply.issued = await asyncio.to_thread(self.auditor.issue, query, requests[0])
        return reply

    async def _requests(self, query: Query) -> list[Request]:
        """The choices of each prompt in turn."""
        sizes = self.engine.info.vocab_size, self.engine.info.context_length
        requests = await self._intake.requests(query, *sizes)
        for place, further in enumerate(further_queries(query, requests[0].sampling.seed), 1):
            with naming_prompt(place):
                requests += await self._intake.requests(further, *sizes)
            await asyncio.sleep(0)  # A brief prompt is tokenised on the event loop.
        may_be_drafted = query.speculation.mode is not Mode.OFF and self.config.drafter != NO_DRAFTER
        memory = self._memory.recall(query.cache_salt) if may_be_drafted else ()
        return [replace(request, memory=memory) for request in requests] if memory else requests

    def _resumed(self, query: Query, resume: Resume, requests: Sequence[Request]) -> Reply:
        return Reply(
            query, resumed(requests, resume, self.engine.info.vocab_size), self.tokenizer, self.engine, self._memory
        )


def _logprobs_for_sure(request: Request) -> int:
    """How many logprobs a request gets if it ends at its first chance, stop strings aside."""
    tokens = request.min_tokens if request.end_tokens else request.max_tokens
    return 0 if request.logprobs is None else tokens * (1 + request.logprobs)


def _check_logprobs(count: int) -> None:
    """Refuse a reply with too many logprobs. The rest of a reply is small beside them."""
    if count > limits.MAX_REPLY_LOGPROBS:
        raise InvalidRequestError(
            f"the reply has {count} logprobs or more, and the limit is {limits.MAX_REPLY_LOGPROBS}: "
            "ask for fewer choices, tokens or alternatives"
        )
