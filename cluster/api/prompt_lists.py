"""A call with several prompts. Each gets the tokens that it would get alone, and the limits hold for all together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from foredraft.cluster import limits
from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.checks import check_count
from foredraft.cluster.api.query import Query
from foredraft.decoding.errors import ContextLengthError, FieldError, InvalidRequestError


def prompts_of(query: Query) -> list[str | Sequence[int]]:
    if isinstance(query.input, Chat):
        raise InvalidRequestError("a chat cannot go with more prompts")
    return [query.input, *query.more_prompts]


def check_prompt_list(query: Query, max_choices: int) -> None:
    if not query.more_prompts:
        return
    if query.resume or query.receipt:
        raise FieldError("resume" if query.resume else "receipt", "cannot go with a list of prompts")
    prompts = prompts_of(query)
    chars = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))
    check_count("the list of prompts", len(prompts) * (query.n or 1), "choices", max_choices)
    check_count("the list of prompts", chars, "characters", limits.MAX_PROMPT_CHARS)
    check_count("the list of prompts", sum(map(len, prompts)) - chars, "token ids", limits.MAX_TOKEN_IDS)


def further_queries(query: Query, seed: int) -> list[Query]:
    """A query for each prompt after the first, under the seed that the first was given or drew."""
    sampling = {**query.sampling, "seed": seed}
    return [replace(query, input=prompt, more_prompts=(), sampling=sampling) for prompt in query.more_prompts]


@contextmanager
def naming_prompt(place: int) -> Iterator[None]:
    """Have a refusal say which prompt of the list it is about."""
    try:
        yield
    except InvalidRequestError as error:
        kind = ContextLengthError if isinstance(error, ContextLengthError) else InvalidRequestError
        raise kind(f"at index {place} of the prompts, {error}") from None
