"""From a query, as the user made it, to requests that the target can trust."""

import datetime
import secrets
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from foredraft.cluster import limits
from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.checks import check_defaults, check_options, check_text_input, check_token_ids
from foredraft.cluster.api.offload import LARGE_INPUT, run_in
from foredraft.cluster.api.query import Query
from foredraft.cluster.api.receipts import Issued
from foredraft.cluster.api.reply_plan import (
    ReplyPlan,
    constraint_grammar,
    rendering_of,
    shown_input,
    shown_tools,
)
from foredraft.cluster.api.tenants import CALLER
from foredraft.cluster.config import Config
from foredraft.decoding.errors import ContextLengthError, InvalidRequestError
from foredraft.decoding.request import Mode, Rejection, Request, Sampling
from foredraft.text.encoder import TooManyTokensError
from foredraft.text.tokenizer import Tokenizer

_DRAWN_SEED_BITS = 53  # What a JSON number carries exactly.
_BRIEF_PROMPT = 256  # Characters, which take less time to tokenise than to hand to a thread.


class Intake:
    """Checks, tokenises and compiles. All that can take long runs in threads, off the replica's event loop."""

    def __init__(self, config: Config, tokenizer: Tokenizer, drafter_tokenizer: Tokenizer | None = None) -> None:
        check_defaults(config.target, tokenizer.sampling_defaults)
        self._config = config
        self._tokenizer = tokenizer
        self._drafter_tokenizer = drafter_tokenizer
        # Large inputs queue among themselves, so that no number of them can take every thread from the others.
        self._small_pool = ThreadPoolExecutor(4, "intake")
        self._large_pool = ThreadPoolExecutor(2, "intake-large")
        self._tokenize_pool = ThreadPoolExecutor(1, "intake-tokenize")  # Its inputs may be far larger than the context.
        self._grammar_pool = ThreadPoolExecutor(4, "intake-grammar")  # A grammar's size says little about its cost.

    def with_defaults(self, query: Query) -> Query:
        """The query with what its chat leaves to the server: whether the thought comes apart, and the date."""
        chat = query.input
        if not isinstance(chat, Chat):
            return query
        if chat.reasoning.separate is None:
            chat = replace(chat, reasoning=replace(chat.reasoning, separate=self._config.separate_reasoning))
        if chat.date is None and self._tokenizer.template.reads_date:
            chat = replace(chat, date=datetime.date.today())
        return replace(query, input=chat)

    async def requests(
        self, query: Query, vocab_size: int, context_length: int, issued: Issued | None = None
    ) -> list[Request]:
        """Return a request for each of the query's choices, or raise `InvalidRequestError`.

        For an audit, `issued` has the prompt's ids and the length that the reply's server says it came to.
        """
        check_options(query, self._config, vocab_size)
        if self._drafter_tokenizer and query.speculation.rule == Rejection():
            raise InvalidRequestError("the rejection rule needs a drafter with the target's tokenizer")
        eos_ids = frozenset(token for token in self._tokenizer.eos_ids if 0 <= token < vocab_size)
        prompt = await self._prompt(issued.prompt_ids if issued else shown_input(query), vocab_size, context_length)
        chat = query.input if isinstance(query.input, Chat) else None
        plan = ReplyPlan(chat, query.constraint, prompt, self._tokenizer) if chat else None
        room = context_length - len(prompt)
        max_tokens = min(issued.max_tokens, room) if issued else self._max_tokens(query, plan, room)
        grammar = await self._grammar(query, plan, has_eos=bool(eos_ids))
        if plan:
            grammar = plan.budgeted(grammar, default_length=max_tokens if query.max_tokens is None else None)
        end_tokens = frozenset(query.stop_token_ids)
        if not query.ignore_eos:
            end_tokens |= eos_ids
        request = Request(
            id=uuid.uuid4().hex,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=self._sampling(query, vocab_size),
            speculation=query.speculation,
            end_tokens=end_tokens,
            min_tokens=query.min_tokens,
            logprobs=query.logprobs,
            grammar=grammar,
            prediction=await self._prediction(query.prediction, vocab_size, context_length),
            drafter_prompt=await self._drafter_prompt(query, prompt),
            cache_salt=CALLER.get().salt_for(query.cache_salt),
        )
        return [replace(request, id=f"{request.id}-{choice}", choice=choice) for choice in range(query.n or 1)]

    async def tokenize(self, given: str | Chat) -> list[int]:
        """The ids of an input, even if they would not fit the context."""
        size = await self._checked_size(given)
        pool = self._tokenize_pool if size > LARGE_INPUT else self._small_pool
        with suppress(TooManyTokensError):
            ids = await run_in(pool, lambda: self._encode(given, limits.MAX_TOKEN_IDS))
            if len(ids) <= limits.MAX_TOKEN_IDS:
                return ids
        raise InvalidRequestError(f"the input has too many tokens; the limit is {limits.MAX_TOKEN_IDS}")

    async def tokenize_within(self, given: str | Chat, context_length: int) -> list[int]:
        """The ids of an input. One that is far too long for the context is refused before all of it is tokenised."""
        size = await self._checked_size(given)
        try:
            if isinstance(given, str) and size <= _BRIEF_PROMPT:
                return self._encode(given, context_length)
            return await run_in(self._pool_for(size), lambda: self._encode(given, context_length))
        except TooManyTokensError:
            raise _too_long(f"{size} characters", context_length) from None

    async def _prompt(self, given: str | Sequence[int] | Chat, vocab_size: int, context_length: int) -> tuple[int, ...]:
        if not given:
            raise InvalidRequestError("the prompt is empty")
        if isinstance(given, str | Chat):
            given = await self.tokenize_within(given, context_length)
            if not given:
                raise InvalidRequestError("the prompt is empty once tokenised")
        if len(given) >= context_length:
            raise _too_long(f"{len(given)} tokens", context_length)
        check_token_ids("the prompt", given, vocab_size)
        return tuple(given)

    async def _prediction(self, text: str, vocab_size: int, context_length: int) -> tuple[int, ...]:
        if not text:
            return ()
        try:
            tokens = await run_in(self._pool_for(len(text)), lambda: self._tokenizer.encode_text(text, context_length))
        except TooManyTokensError:
            raise InvalidRequestError(f"prediction has more tokens than the context holds, {context_length}") from None
        check_token_ids("prediction", tokens, vocab_size)
        return tuple(tokens)

    async def _drafter_prompt(self, query: Query, prompt: tuple[int, ...]) -> tuple[int, ...]:
        """The prompt for a drafter with another tokenizer: the chat in its own template, or else the same text."""
        drafter, given = self._drafter_tokenizer, shown_input(query)
        if drafter is None or query.speculation.mode is Mode.OFF:
            return ()

        def encode() -> list[int]:
            if isinstance(given, Chat):
                with suppress(InvalidRequestError):  # It has no template, or that cannot take this chat.
                    return _encode_chat(given, drafter, limits.MAX_TOKEN_IDS)
            return drafter.encode(self._tokenizer.decode(prompt))

        return tuple(await run_in(self._pool_for(4 * len(prompt)), encode))

    async def _checked_size(self, given: str | Chat) -> int:
        if isinstance(given, str):
            return check_text_input(given)
        return await run_in(self._small_pool, lambda: check_text_input(given))  # It visits each of the chat's values.

    def _pool_for(self, size: int) -> ThreadPoolExecutor:
        return self._large_pool if size > LARGE_INPUT else self._small_pool

    def _encode(self, given: str | Chat, limit: int) -> list[int]:
        if isinstance(given, str):
            return self._tokenizer.encode(given, limit)
        return _encode_chat(given, self._tokenizer, limit)

    async def _grammar(self, query: Query, plan: ReplyPlan | None, has_eos: bool) -> str | None:
        if not (plan.needs_grammar if plan else query.constraint):
            return None
        if not has_eos:
            raise InvalidRequestError("a constraint needs an EOS token to end on, and this model has none")
        if query.ignore_eos or query.min_tokens:
            option = "ignore_eos" if query.ignore_eos else "min_tokens"
            raise InvalidRequestError(f"{option} cannot go with a constraint, which decides where the text ends")
        return await run_in(self._grammar_pool, plan.compile if plan else lambda: constraint_grammar(query.constraint))

    def _max_tokens(self, query: Query, plan: ReplyPlan | None, room: int) -> int:
        """The caller's limit or the server's default, cut to the `room` that the prompt leaves in the context."""
        if query.min_tokens > room:
            raise InvalidRequestError(f"min_tokens is {query.min_tokens}, but the context has room for {room} more")
        if query.max_tokens is not None:
            return min(query.max_tokens, room)
        default = self._config.default_max_tokens + (plan.thought_tokens if plan else 0)
        return min(max(default, query.min_tokens), room)

    def _sampling(self, query: Query, vocab_size: int) -> Sampling:
        """The caller's settings, then the model's, then the neutral ones. A seed that is not given is drawn."""
        values: dict[str, Any] = {"seed": secrets.randbits(_DRAWN_SEED_BITS)}
        values |= {**self._tokenizer.sampling_defaults, **query.sampling}
        sampling = Sampling(**values, logit_bias=tuple(sorted(query.logit_bias.items())))
        keeps_every_token = sampling.top_k >= vocab_size
        return replace(sampling, top_k=0) if keeps_every_token else sampling


def _encode_chat(chat: Chat, tokenizer: Tokenizer, limit: int) -> list[int]:
    tools = [tool.definition for tool in shown_tools(chat)]
    return tokenizer.encode_chat(chat.messages, tools, limit, rendering_of(chat, tokenizer))


def _too_long(length: str, context_length: int) -> ContextLengthError:
    return ContextLengthError(
        f"the prompt is too long: it has {length} and the context holds {context_length} tokens, the reply included"
    )
