"""One request's part of a pass of the target.

For a text that ends in t, a window of the proposals a, b and a runner-up x beside b makes four rows:

    segment   t a b     the logits after t judge a, those after a judge b, and those after b give one more token
    fork          x     in a page of its own; if the target picks x in place of b, these logits give one more token
"""

from dataclasses import dataclass, field

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.decoding.output import Token
from foredraft.decoding.pages import PagePool
from foredraft.decoding.target.sequence import Sequence
from foredraft.decoding.window import Window

MAX_AUDITED_ROWS = 64  # For one audit in one pass. Each has the logits of the whole vocabulary.

Verdict = list[Token] | str  # The new tokens, or why the request failed. A chunk in mid-prompt gives no tokens.


@dataclass(frozen=True)
class Job:
    """The segments to run for one request. Output i of `segment` is judged against proposal i, if there is one."""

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

    def release_forks(self, tokens: list[Token]) -> None:
        """Give the runners-up's pages back. If the new `tokens` went through one, the text takes over its page."""
        for (index, token), segment in self.forks.items():
            # A runner-up that was picked is followed by exactly one token, from its own row.
            was_picked = index == len(tokens) - 2 and tokens[index].id == token
            if was_picked:
                self.sequence.table.adopt_branch(segment)
            else:
                self.sequence.table.drop_branch(segment)


def prefill_job(sequence: Sequence, budget: int) -> Job:
    """A job that reads the next chunk of the request's known text, in at most `budget` rows."""
    table = sequence.table
    # Under a rule that needs proposals, the row of the last token waits for one like any other.
    readable = table.pending - 1 if sequence.needs_proposals else table.pending
    rows = table.chunk(min(budget, readable))
    chunk = sequence.tokens[table.computed : table.computed + rows]
    reaches_the_end = rows == table.pending
    claimed = sequence.claimed_tokens(min(budget - rows, MAX_AUDITED_ROWS - 1)) if reaches_the_end else ()
    while claimed and not table.reserve(len(sequence.tokens) + len(claimed)):  # It is not worth a preemption.
        claimed = claimed[:-1]
    outputs = 1 + len(claimed) if reaches_the_end else 0
    return Job(sequence, table.segment([*chunk, *claimed], outputs), prefill=True)


def plain_job(sequence: Sequence) -> Job:
    """A job that decodes one token, with no drafts. A running request always has the page for that."""
    return Job(sequence, sequence.table.segment(sequence.tokens[-1:], outputs=1))


def verify_job(sequence: Sequence, window: Window, pool: PagePool) -> Job:
    """A job that verifies as much of the window as there is memory for. No draft is worth a preemption."""
    length, table, proposals = len(sequence.tokens), sequence.table, window.proposals.copy()
    required = 1 if sequence.needs_proposals else 0
    del proposals[required + table.room_for_drafts :]
    while not table.reserve(length + len(proposals)) and len(proposals) > required:
        proposals.pop()
    fed = [guess.token for guess in proposals]
    if fed and (sequence.needs_proposals or fed[-1] in sequence.request.end_tokens):
        fed.pop()  # No token would be taken from its row.
    segment = table.segment(sequence.tokens[-1:], outputs=len(fed) + 1, drafts=fed)

    runners_up = [(index, guess) for index, guess in window.runners_up if index < len(fed)][: table.room_for_branches]
    forks = {}
    for index, guess in runners_up:
        page, slot = divmod(length + index, PAGE_SIZE)
        pages = [*table.pages[:page], pool.take()]
        copied_page = table.pages[page] if slot else None
        forks[index, guess.token] = table.branch(Segment([guess.token], length + index, pages, 1, copied_page))
    return Job(sequence, segment, Window(proposals, runners_up), forks)
