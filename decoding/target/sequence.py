"""A request as the target holds it."""

from collections.abc import Iterable
from typing import Any

from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.output import Finish, Stats
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import Draft, DraftParams, Guess, PackedGuess
from foredraft.decoding.request import Request
from foredraft.decoding.window import Window


class Sequence:
    """One request's text, its pages, and what the drafter has sent for it."""

    def __init__(self, key: int, request: Request, output: Iterable[int], sampler: Any, pool: PagePool) -> None:
        self.key = key  # Names it to the drafter.
        self.request = request
        self.mode = request.speculation.mode
        self.needs_proposals = request.speculation.needs_proposals  # Its rule cannot pick a token without one.
        self.sampler = sampler  # The model's state for this request. The core only keeps it alive.
        self.tokens = [*request.prompt, *output]  # Only grows. The model has yet to read the last of them.
        self.table = pool.table(self.tokens, request.cache_salt, request.prompt)
        self.stats = Stats()
        self.acceptance = DecayingMean()  # Of its own proposals.
        self.draft: Draft | None = None  # The newest; None while the drafter does not know this request.
        self.undrafted = False  # The drafter has failed at it, and is not asked again.

        # The next window. After each verdict and each preemption the scheduler sets the other three afresh.
        self.needs_draft_params = True
        self.draft_params = DraftParams()
        self.waiting_since = 0.0  # When it was asked for, or when the drafter last got on with the prompt.
        self.window_was_ready = False  # The drafter had run ahead, and sent its start before it was asked for.

    @property
    def prefilling(self) -> bool:
        """Whether its next pass reads known text, and so has no window.

        That includes the pass that gives the first token, so that it waits for no draft, unless the rule needs one.
        An audit knows all of its text, so it is a prefill to the end.
        """
        awaits_first_token = not self.stats.target_passes and not self.needs_proposals
        return awaits_first_token or self.unread > 1

    @property
    def unread(self) -> int:
        """How many known tokens the model has yet to read."""
        return self.table.pending + (self.remaining if self.request.claim else 0)

    @property
    def remaining(self) -> int:
        """How many more tokens it may get."""
        return self.request.max_length - len(self.tokens)

    @property
    def finish(self) -> Finish | None:
        """Why it has ended, or None if it has not."""
        if len(self.tokens) > len(self.request.prompt) and self.tokens[-1] in self.request.end_tokens:
            return Finish.STOP
        return None if self.remaining else Finish.LENGTH

    def claimed_tokens(self, limit: int) -> tuple[int, ...]:
        """The next tokens of an audit's claim, at most `limit`. Never the last one, whose row would judge nothing."""
        if not self.request.claim:
            return ()
        start = len(self.tokens) - len(self.request.prompt)
        return self.request.claim.tokens[start : start + min(limit, self.remaining - 1)]

    def count_cached(self, tokens: int) -> None:
        """Add tokens that the prefix cache saved to the stats.

        Only the first prefill counts: one after a preemption or a replay finds the request's own pages.
        """
        if len(self.tokens) == len(self.request.prompt):
            self.stats.cached_tokens = min(self.stats.cached_tokens + tokens, self.table.computed)

    def stop_drafting(self) -> None:
        """Have the target write the rest alone, whatever the request's mode and rule."""
        self.undrafted = True
        self.draft, self.draft_params = None, DraftParams()

    def next_guesses(self) -> tuple[PackedGuess, ...]:
        """What the drafter has sent for the next position, with all that follows it."""
        return self.draft.after(self.tokens) if self.draft else ()

    def drafted_window(self, max_length: int) -> Window:
        """What the drafter has sent for the next `max_length` positions, up to an end token or the request's limit."""
        window, end_tokens = Window(), self.request.end_tokens
        guesses = self.next_guesses()
        for index in range(min(max_length, self.remaining)):
            if not guesses:
                break
            proposal, *others = map(Guess._make, guesses)
            window.proposals.append(proposal)
            # A runner-up's row is there to give the token after it, and nothing comes after an end token.
            window.runners_up += [(index, guess) for guess in others if guess.token not in end_tokens]
            guesses = () if proposal.token in end_tokens else proposal.children
        return window
