"""From a plan to its replies, which the server's scheduler and planner write in this process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from rich.console import Console
from rich.progress import Progress

from foredraft.decoding.batch import pages_for
from foredraft.decoding.drafter.lookup import Repetition
from foredraft.decoding.drafter.planner import Planner
from foredraft.decoding.errors import ForedraftError, InvalidRequestError
from foredraft.decoding.pages import PagePool
from foredraft.decoding.request import Request
from foredraft.models.memory import SLOTS_HELD_PER_REQUEST, whole_page_cache
from foredraft.models.sampling.sampler import Sampler
from foredraft.tools.engine import DRAFTER_COSTS, LocalEngine, cache_for
from foredraft.tools.pair.code import OPENING
from foredraft.tools.pair.models import Pair
from foredraft.tools.pair.plan import Plan
from foredraft.tools.pair.prompts import asks_for_python
from foredraft.tools.pair.records import Reply
from foredraft.tools.pair.writing import Writer
from foredraft.tools.terminal import note

MAX_RUNNING = 72  # Replies that are written at once.


def measure(plan: Plan, pair: Pair, collect: Callable[[list[Reply]], None]) -> None:
    """Write the plan's replies.

    `collect` gets them in order, those to one prompt and seed under all settings at once, so that they can be compared.
    """
    settings = plan.settings()
    replies = [
        Reply(prompt, plan.seed + repeat, setting, [], "")
        for repeat in range(plan.repeats)
        for prompt in range(len(plan.prompts))
        for setting in settings
    ]
    finished: set[int] = set()
    collected = 0
    with _progress(len(replies)) as advance:
        for index in _write(plan, pair, replies, advance):
            finished.add(index)
            while finished.issuperset(range(collected, collected + len(settings))):
                collect(replies[collected : collected + len(settings)])
                collected += len(settings)
            at_a_milestone = len(finished) % MAX_RUNNING == 0 or len(finished) == len(replies)
            if at_a_milestone and not sys.stderr.isatty():
                note(f"{len(finished)} of {len(replies)} replies")


def _write(plan: Plan, pair: Pair, replies: list[Reply], advance: Callable[[float], None]) -> Iterator[int]:
    """Fill the replies in, and yield the index of each as it ends. `advance` hears each token's share of a reply."""
    prompts = [_encode(plan, pair, index) for index in range(len(plan.prompts))]
    max_running, pages = _capacity(plan, pair, prompts, len(replies))
    writers: dict[str, Writer] = {}  # Of the replies that are under way, by their request's id.
    planner = _planner(pair, pages, max_running, lambda request: writers[request.id].drafter_sampler)
    engine = LocalEngine(pair.target, pages, max_running, planner, pair.drafter)
    unstarted = enumerate(replies)
    while True:
        for index, reply in islice(unstarted, max_running - len(writers)):
            fenced = asks_for_python(plan.prompts[reply.prompt])
            writer = Writer(pair.tokenizer, str(index), prompts[reply.prompt], plan.max_tokens, reply, fenced)
            writers[writer.request.id] = writer
            engine.submit(writer.request, writer.target_sampler)
        if not writers:
            return
        for job, delta in engine.step():
            if delta.error:
                raise ForedraftError(f"the target cannot go on: {delta.error}")
            writer, (token,) = writers[delta.request_id], delta.tokens
            writer.add(token, job.window.proposals[0] if job.window.proposals else None)
            advance(1 / plan.max_tokens)
            if writer.done:
                advance(1 - len(writer.reply.token_ids) / plan.max_tokens)
                engine.cancel(delta.request_id)  # The scheduler knows nothing of a fence.
                del writers[delta.request_id]
                yield int(delta.request_id)


def _planner(pair: Pair, pages: int, max_running: int, make_sampler: Callable[[Request], Sampler]) -> Planner:
    """A planner whose proposals all come from the drafter that is measured. A server's mixes a model with lookup."""
    if pair.drafter is None:
        return Planner(PagePool(0), None, sys.maxsize, make_sampler, make_sources=lambda _: [Repetition()])
    pool, context_length = cache_for(pair.drafter, pages, max_running), pair.drafter.shape.context_length
    return Planner(pool, DRAFTER_COSTS, context_length, make_sampler, make_sources=lambda _: [])


def _capacity(plan: Plan, pair: Pair, prompts: list[tuple[int, ...]], num_replies: int) -> tuple[int, int]:
    """How many replies to write at once, and how many pages each model needs for that.

    No shared prefix is counted on, because a drafter that ran out of pages would leave positions without a proposal.
    """
    longest = max(prompts, key=len)
    pages_each = pages_for(len(longest) + plan.max_tokens) + 1  # Admission wants a spare page for each request.
    max_running = min(MAX_RUNNING, num_replies)
    for runner in pair.runners:
        budget = whole_page_cache(runner, pair.device, MAX_RUNNING)
        max_running = min(max_running, budget.pages // pages_each)
        if budget.states.slots:
            max_running = min(max_running, max(budget.states.slots // SLOTS_HELD_PER_REQUEST, 1))
    if not max_running:
        raise ForedraftError(f"free memory does not hold prompt {prompts.index(longest) + 1} and one reply")
    return max_running, max_running * pages_each


def _encode(plan: Plan, pair: Pair, index: int) -> tuple[int, ...]:
    """The tokens of the plan's prompt at `index`, checked against both models."""
    prompt, tokenizer = plan.prompts[index], pair.tokenizer
    opening = OPENING if asks_for_python(prompt) else ""
    try:
        if plan.raw:
            tokens = tokenizer.encode(f"{prompt.text}\n{opening}" if opening else prompt.text)
        else:
            tokens = tokenizer.encode_chat([{"role": "user", "content": prompt.text}])
            tokens += tokenizer.encode_output(opening)
    except InvalidRequestError as error:
        raise ForedraftError(f"prompt {index + 1}: {error} (--raw applies no template)") from None
    context = min(runner.shape.context_length for runner in pair.runners)
    if len(tokens) + plan.max_tokens > context:
        raise ForedraftError(
            f"prompt {index + 1} has {len(tokens)} tokens, and with its reply it overruns the context of {context}: "
            "lower --max-tokens or --max-prompt-chars"
        )
    if not tokens or max(tokens) >= pair.target.shape.vocab_size:
        raise ForedraftError(f"prompt {index + 1} has no tokens, or one that the target lacks")
    return tuple(tokens)


@contextmanager
def _progress(replies: int) -> Iterator[Callable[[float], None]]:
    """A bar, on a terminal only."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(f"writing {replies} replies", total=replies)
        yield lambda done: bar.advance(task, done)
