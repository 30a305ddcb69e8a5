"""From a plan to batches of requests that fit the memory, and from those to replies."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from foredraft.decoding.batch import pages_for
from foredraft.decoding.errors import ForedraftError, InvalidRequestError
from foredraft.decoding.request import Request, Sampling, Speculation
from foredraft.models.memory import target_pages
from foredraft.tools.pair.code import OPENING
from foredraft.tools.pair.models import Pair
from foredraft.tools.pair.plan import Plan, parse_rule
from foredraft.tools.pair.prompts import asks_for_python
from foredraft.tools.pair.reader import Text, pages_for_reply
from foredraft.tools.pair.records import Reply
from foredraft.tools.pair.writing import Writer, write
from foredraft.tools.terminal import note

BATCH_REPLIES = 72


def measure(plan: Plan, pair: Pair, collect: Callable[[list[Reply]], None]) -> None:
    """`collect` gets the replies to one prompt and seed under all settings at once, so that they can be compared."""
    prompts = [_encode(plan, pair, index) for index in range(len(plan.prompts))]
    settings = plan.settings()
    replies = [
        Reply(prompt, plan.seed + repeat, setting, [], "")
        for repeat in range(plan.repeats)
        for prompt in range(len(prompts))
        for setting in settings
    ]
    budget = min(target_pages(runner, pair.device, BATCH_REPLIES, None) for runner in pair.runners)
    written = collected = 0
    with _progress(len(replies)) as advance:
        for batch, pages in list(_batches(replies, prompts, plan, budget)):
            write(pair, [_writer(plan, pair, prompts[reply.prompt], reply) for reply in batch], pages, advance)
            written += len(batch)
            while collected + len(settings) <= written:
                collect(replies[collected : collected + len(settings)])
                collected += len(settings)
            if not sys.stderr.isatty():
                note(f"{written} of {len(replies)} replies")


def _encode(plan: Plan, pair: Pair, index: int) -> Text:
    prompt, tokenizer = plan.prompts[index], pair.tokenizer
    opening = OPENING if asks_for_python(prompt) else ""
    try:
        if plan.raw:
            tokens = tokenizer.encode(f"{prompt.text}\n{opening}" if opening else prompt.text)
        else:
            tokens = tokenizer.encode_chat([{"role": "user", "content": prompt.text}]) + tokenizer.encode_output(
                opening
            )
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


def _batches(
    replies: Sequence[Reply], prompts: Sequence[Text], plan: Plan, budget: int
) -> Iterator[tuple[Sequence[Reply], int]]:
    """Each with the most pages that it can need. A prompt's settings stay together if they fit, as they share rows."""

    def pages(batch: Sequence[Reply]) -> int:
        shared = sum(pages_for(len(prompts[index])) for index in {reply.prompt for reply in batch})
        return shared + len(batch) * pages_for_reply(plan.max_tokens)

    start, together = 0, len(plan.settings())
    while start < len(replies):
        longest = range(min(start + BATCH_REPLIES, len(replies)), start, -1)
        if not (ends := [end for end in longest if pages(replies[start:end]) <= budget]):
            raise ForedraftError(f"free memory does not hold prompt {replies[start].prompt + 1} and one reply")
        end = next((end for end in ends if not end % together), ends[0])
        yield replies[start:end], pages(replies[start:end])
        start = end


def _writer(plan: Plan, pair: Pair, prompt: Text, reply: Reply) -> Writer:
    setting = reply.setting
    request = Request(
        id="",
        prompt=prompt,
        max_tokens=plan.max_tokens,
        sampling=Sampling(reply.seed, setting.temperature, setting.top_k),
        speculation=Speculation(rule=parse_rule(setting.rule)),
        end_tokens=pair.tokenizer.eos_ids,
    )
    return Writer(pair, request, reply, fenced=asks_for_python(plan.prompts[reply.prompt]))


@contextmanager
def _progress(replies: int) -> Iterator[Callable[[float], None]]:
    """A bar, on a terminal only."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(f"writing {replies} replies", total=replies)
        yield lambda done: bar.advance(task, done)
