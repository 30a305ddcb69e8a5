"""Waiting for drafts: which requests join the next pass, and whether the target holds it back for a moment."""

from collections.abc import Mapping
from math import inf

from foredraft.decoding.control.controller import Controller
from foredraft.decoding.request import Mode
from foredraft.decoding.target.channel import DrafterChannel
from foredraft.decoding.target.sequence import Sequence
from foredraft.decoding.window import Window

# How long a request that asked for drafts waits for them before the target goes on alone.
DEADLINE_SECONDS = 1.0
PROPOSAL_DEADLINE_SECONDS = 5.0  # Longer, where going on alone changes the text.


class DraftWaiter:
    """Decides between running a pass now and idling for the *late* requests, whose windows are still being drafted."""

    def __init__(self, controller: Controller, channel: DrafterChannel) -> None:
        self.retry_at = inf  # When the pass that was last held back should be planned again.
        self._controller = controller
        self._channel = channel
        self._awaited: set[Sequence] = set()  # Whose drafts the target is idle for,
        self._idle_since = 0.0  # and since when.

    def select(self, offers: Mapping[Sequence, Window], has_prefill: bool, now: float) -> list[Sequence]:
        """The decoding requests that join the pass: none, if it is better held back. One with a prefill never is."""
        overlap = self._controller.overlap
        # What is left of a draft that will be replaced is better than nothing, but no reason not to wait for the next.
        offers = {s: Window() if overlap.awaits_redraft(s) else offer for s, offer in offers.items()}
        late = {s: deadline for s, offer in offers.items() if now < (deadline := self._deadline(s, offer))}
        resting = overlap.resting(offers, late)
        joining = [s for s in offers if s not in resting and (s not in late or _joins_though_late(s, offers[s]))]
        if not has_prefill:
            if (until := self._hold_until(offers, late, joining, now)) > now:
                if not self._awaited:
                    self._idle_since = now
                self._awaited, self.retry_at = set(late), until
                return []
            if drafted := [offers[s] for s in joining if offers[s].proposals or s in self._awaited]:
                self._controller.estimates.observe_wait(now - self._idle_since if self._awaited else 0, drafted)
        self.stop_waiting()
        return joining

    def stop_waiting(self) -> None:
        self._awaited = set()

    def _deadline(self, sequence: Sequence, offer: Window) -> float:
        """Until when the rest of this request's window is expected; in the past if no more is to come."""
        if not self._channel.connected or _is_complete(sequence, offer):
            return -inf
        # A silent drafter costs one deadline, not one for each token.
        since = min(sequence.waiting_since, self._channel.unanswered_since)
        if sequence.needs_proposals:
            return since + PROPOSAL_DEADLINE_SECONDS
        if sequence.mode != Mode.AUTO:
            return since + DEADLINE_SECONDS
        if sequence.draft and sequence.draft.backlog:
            return -inf  # The target goes on alone while the drafter reads the prompt.
        return since + self._controller.patience(sequence)

    def _hold_until(
        self, offers: Mapping[Sequence, Window], late: Mapping[Sequence, float], joining: list[Sequence], now: float
    ) -> float:
        """Until when to run nothing at all; `now` to run the pass. `late` has each late request's deadline."""
        # If all that could run has asked for drafts and has none yet, the wait holds nobody else up.
        if all(s in late and s.mode != Mode.AUTO and not offers[s].proposals for s in joining):
            return min(late.values(), default=inf)
        # Otherwise everybody pays for it, so it is short whatever a request's own deadline.
        ends = {s: min(deadline, s.waiting_since + self._controller.patience(s)) for s, deadline in late.items()}
        due_soon = {sequence: end for sequence, end in ends.items() if now < end}
        if due_soon and self._controller.overlap.worth_waiting(offers, due_soon):
            return min(due_soon.values())
        return now


def _is_complete(sequence: Sequence, offer: Window) -> bool:
    """Whether the drafter will add nothing to this window."""
    if not sequence.draft_params.wants_more(len(offer.proposals), offer.survival()[-1]):
        return True
    if offer.proposals and offer.proposals[-1].token in sequence.request.end_tokens:
        return True
    draft = sequence.draft
    return draft is not None and draft.stuck and draft.anchor == len(sequence.tokens)


def _joins_though_late(sequence: Sequence, offer: Window) -> bool:
    """Whether a request whose window is still being drafted joins a pass with what it has, rather than skip it."""
    lacks_a_needed_proposal = sequence.needs_proposals and not offer.proposals
    return sequence.mode != Mode.SERIAL and not lacks_a_needed_proposal
