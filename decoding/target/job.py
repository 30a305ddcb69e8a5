"""One request's part of a pass of the target."""

from dataclasses import dataclass, field

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.decoding.output import Token
from foredraft.decoding.pages import PagePool
from foredraft.decoding.target.sequence import Sequence
from foredraft.decoding.window import Window

MAX_AUDITED_ROWS = 64  # For one audit in one pass. Each has the logits of the whole vocabulary.

Verdict = list[Token] | str  # The new tokens, or why the request failed.


@dataclass(frozen=True)
class Job:
    """Output i of `segment` is judged against proposal i, if there is one. Each runner-up has a row and a page."""

    sequence: Sequence
    segment: Segment
    window: Window = field(default_factory=Window)
    forks: dict[tuple[int, int], Segment] = field(default_factory=dict)  # By the runner-up's index and token.
    prefill: bool = False  # It reads text that is already known, and has no window.

    @property
    def segments(self) -> list[Segment]:
        return [self.segment, *self.forks.values()]

    @property
    def rows(self) -> int:
        return len(self.segment.tokens) + len(self.forks)

    def settle(self, tokens: list[Token], pool: PagePool) -> None:
        """If the verdict went through a runner-up, its page becomes the text's. The others are given back."""
        for (index, token), segment in self.forks.items():
            if index == len(tokens) - 2 and tokens[index].id == token:
                self.sequence.table.place(len(segment.pages) - 1, segment.pages[-1])
            else:
                pool.release(segment.pages[-1])


def prefill_job(sequence: Sequence, budget: int) -> Job:
    table = sequence.table
    # Under a rule that wants a proposal, the last token waits for one like any other.
    rows = min(budget, table.pending - sequence.needs_proposals)
    chunk = sequence.tokens[table.computed : table.computed + rows]
    claimed = sequence.claimed(min(budget - rows, MAX_AUDITED_ROWS - 1))
    while claimed and not table.reserve(len(sequence.tokens) + len(claimed)):  # It is not worth a preemption.
        claimed = claimed[:-1]
    outputs = (rows == table.pending) + len(claimed)
    return Job(sequence, Segment([*chunk, *claimed], table.computed, table.pages, outputs), prefill=True)


def verify_job(sequence: Sequence, wanted: Window, pool: PagePool) -> Job:
    """As much of the window as there are pages for: it is not worth a preemption."""
    length, table, line = len(sequence.tokens), sequence.table, wanted.proposals.copy()
    while not table.reserve(length + len(line)) and len(line) > sequence.needs_proposals:
        line.pop()
    fed = [guess.token for guess in line]
    if fed and (sequence.needs_proposals or fed[-1] in sequence.request.end_tokens):
        fed.pop()  # Nothing would be taken from the row after it.

    runners_up = [(index, guess) for index, guess in wanted.runners_up if index < len(fed)][: pool.available]
    forks = {}
    for index, guess in runners_up:
        page, slot = divmod(length + index, PAGE_SIZE)
        pages = [*table.pages[:page], pool.take()]
        forks[index, guess.token] = Segment(
            [guess.token], length + index, pages, 1, table.pages[page] if slot else None
        )
    segment = Segment([sequence.tokens[-1], *fed], length - 1, table.pages, len(fed) + 1)
    return Job(sequence, segment, Window(line, runners_up), forks)
