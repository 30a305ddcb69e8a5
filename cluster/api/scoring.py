"""Giving a prompt back, with the logprob of each of its tokens.

A request to the target has logits only from its prompt's last token on, and the prefix cache may spare it the rest. So
a prompt is scored as an audit is run: its first token is the prompt, and the others are claimed as the output. Each
then has a row of its own, whatever is cached and with no drafter. The reply that follows finds the prompt in the cache.
"""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.choice import spelled_logprobs
from foredraft.cluster.api.query import Echo, Logprob, Query
from foredraft.cluster.api.source import Reservation, TokenSource
from foredraft.cluster.api.tenants import CALLER
from foredraft.decoding.errors import FieldError
from foredraft.decoding.request import Claim, Mode, Request, Sampling, Speculation
from foredraft.text.spelling import spell_out
from foredraft.text.tokenizer import Tokenizer


def check_echo(query: Query) -> None:
    if query.echo and isinstance(query.input, Chat):
        raise FieldError("echo", "needs a prompt, not a chat")
    if query.receipt and query.max_tokens == 0:
        raise FieldError("receipt", "needs a token to vouch for, and max_tokens is 0")


def echoed_logprobs(request: Request) -> int:
    """How many logprobs come with the echo of a request's prompt, the alternatives included."""
    return 0 if request.logprobs is None else (len(request.prompt) - 1) * (1 + request.logprobs)


async def echo_prompts(
    prompts: Sequence[tuple[str | Sequence[int], Request]], tokenizer: Tokenizer, engine: TokenSource
) -> list[Echo]:
    """The echo of each prompt, which is given as the caller wrote it and with one of its requests.

    The caller must hold a place in the engine for each: the scoring runs in those.
    """
    scorings = [scoring_request(request) for _, request in prompts if echoed_logprobs(request)]
    logprobs: dict[str, list[Logprob]] = {scoring.id: [] for scoring in scorings}
    if scorings:
        async with aclosing(engine.generate(scorings, Reservation(0, CALLER.get()))) as deltas:
            async for delta in deltas:
                logprobs[delta.request_id] += spelled_logprobs(delta.tokens, tokenizer)
                await asyncio.sleep(0)  # Other streams should not wait for all that a pass brings.
    made = []
    for given, request in prompts:
        text = given if isinstance(given, str) else await asyncio.to_thread(spell_out, tokenizer, given)
        made.append(Echo(text, request.prompt, tuple(logprobs.get(_scoring_id(request), ()))))
    return made


def scoring_request(request: Request) -> Request:
    """The request that scores the prompt of this one."""
    claimed = request.prompt[1:]
    return Request(
        id=_scoring_id(request),
        prompt=request.prompt[:1],
        max_tokens=len(claimed),
        speculation=Speculation(Mode.OFF),
        logprobs=request.logprobs,
        cache_salt=request.cache_salt,
        claim=Claim(claimed, Sampling()),
    )


def _scoring_id(request: Request) -> str:
    return f"{request.id}-prompt"
