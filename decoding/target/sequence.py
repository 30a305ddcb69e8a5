"""A request as the target holds it."""

from collections.abc import Iterable
from typing import Any

from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.output import Finish, Stats
from foredraft.decoding.pages import PagePool, PageTable
from foredraft.decoding.protocol import Draft, DraftParams, Guess
from foredraft.decoding.request import Mode, Request
from foredraft.decoding.window import Window


class Sequence:
    def __init__(self, key: int, request: Request, output: Iterable[int], sampler: Any, pool: PagePool) -> None:
        self.key = key
        self.request = request
        self.sampler = sampler  # The model's state for this request. The core only keeps it alive.
        self.tokens = [*request.prompt, *output]  # Only grows. Its last token is never computed yet.
        self.table = PageTable(pool, self.tokens, request.cache_salt)
        self.stats = Stats()
        self.needs_proposals = request.speculation.needs_proposals
        self.acceptance = DecayingMean()

        self.draft: Draft | None = None  # The newest; None while the drafter does not know this request.
        # These three describe the coming pass, and start afresh after each one.
        self.order: DraftParams | None = None
        self.waiting_since = 0.0
        self.found_ready = False

    @property
    def mode(self) -> Mode:
        return self.request.speculation.mode

    @property
    def prefilling(self) -> bool:
        """The pass that gives the first token is part of the prefill, and so never waits for drafts, if it can be.

        An audit knows all of its text, so it is a prefill to the end.
        """
        return self.unread > 1 or not (self.stats.target_passes or self.needs_proposals)

    @property
    def unread(self) -> int:
        """How much known text the model has yet to see."""
        return self.table.pending + (self.remaining if self.request.claim else 0)

    def claimed(self, most: int) -> tuple[int, ...]:
        """What an audit feeds after its text so far. Nothing would be taken from the row of the claim's last token."""
        claim, start = self.request.claim, len(self.tokens) - len(self.request.prompt)
        return claim.tokens[start : start + min(most, self.remaining - 1)] if claim else ()

    @property
    def remaining(self) -> int:
        return self.request.max_length - len(self.tokens)

    @property
    def finish(self) -> Finish | None:
        if len(self.tokens) > len(self.request.prompt) and self.tokens[-1] in self.request.end_tokens:
            return Finish.STOP
        return None if self.remaining else Finish.LENGTH

    @property
    def awaits_block(self) -> bool:
        """Whether all that it has is what is left of an earlier block."""
        return self.draft is not None and self.draft.features is not None and self.draft.anchor < len(self.tokens)

    def count_cached(self, tokens: int) -> None:
        """Only the first prefill counts: one after a preemption or a replay finds the request's own pages."""
        if len(self.tokens) == len(self.request.prompt):
            self.stats.cached_tokens = min(self.stats.cached_tokens + tokens, self.table.computed)

    def offer(self, most: int) -> Window:
        """What the drafter has for the next `most` positions, as far as the text can go."""
        window, ends = Window(), self.request.end_tokens
        if self.needs_proposals and self.awaits_block:
            return window  # That block will propose otherwise, and choosing between the two would bias the text.
        guesses = self.draft.after(self.tokens) if self.draft else ()
        while guesses and len(window.proposals) < min(most, self.remaining):
            proposal, *others = map(Guess._make, guesses)
            window.runners_up += [(len(window.proposals), guess) for guess in others if guess.token not in ends]
            window.proposals.append(proposal)
            guesses = () if proposal.token in ends else proposal.children
        return window
