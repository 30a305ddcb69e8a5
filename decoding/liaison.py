"""The target's end of the protocol."""

from collections.abc import Iterable, Mapping
from math import inf

from foredraft.decoding.protocol import NEVER, Drafts, Order, Stamp, Sync, Update
from foredraft.decoding.sequence import Sequence

RESEND_SECONDS = 0.1


class Liaison:
    def __init__(self, incarnation: int) -> None:
        self.context_length = 0  # The drafter's, which may be the shorter one; 0 while there is no drafter.
        self.unanswered_since = inf
        self.resend_at = inf
        self._sent = Stamp(incarnation, 0)
        self._heard = NEVER
        self._told: dict[int, tuple[int, Order]] | None = None  # The lengths and orders of the last `Sync`.

    def receive(self, message: Drafts, sequences: Iterable[Sequence], now: float) -> bool:
        """Hand each sequence its draft, unless the message is outdated."""
        if message.stamp <= self._heard or not self.context_length:
            return False
        self._heard = message.stamp
        # Keys mean nothing to another incarnation of the target.
        drafts = message.drafts if message.answers.incarnation == self._sent.incarnation else {}
        for sequence in sequences:
            before, sequence.draft = sequence.draft, drafts.get(sequence.key)
            if sequence.draft and sequence.draft.backlog and (not before or sequence.draft.backlog < before.backlog):
                sequence.waiting_since = now  # The drafter is working through a long prompt.
        self.unanswered_since = inf
        if message.answers != self._sent:
            self.resend_at = min(self.resend_at, now + RESEND_SECONDS)
        elif not self._told:
            self.resend_at = inf  # The drafter is known to be empty, and nothing is awaited from it.
        return True

    def expect(self, incarnation: int, context_length: int) -> bool:
        """The drafter has died, or its successor is up. Returns whether that is news, as calls come in any order."""
        if (incarnation, context_length) <= (self._heard.incarnation, self.context_length):
            return False
        self._heard, self.context_length = Stamp(incarnation, 0), context_length
        self._told, self.resend_at, self.unanswered_since = None, inf, inf
        return True

    def sync(self, orders: Mapping[Sequence, Order], now: float) -> Sync | None:
        """The message to send now, if there is news or the last one may have been lost."""
        state = {sequence.key: (len(sequence.tokens), order) for sequence, order in orders.items()}
        if not self.context_length or (state == self._told and now < self.resend_at):
            return None
        self._told, self.resend_at = state, now + RESEND_SECONDS
        self._sent = self._sent._replace(number=self._sent.number + 1)
        self.unanswered_since = min(self.unanswered_since, now)
        return Sync(self._sent, {sequence.key: _update(sequence, order) for sequence, order in orders.items()})


def _update(sequence: Sequence, order: Order) -> Update:
    start = sequence.draft.anchor if sequence.draft else len(sequence.request.prompt)
    return Update(None if sequence.draft else sequence.request, start, tuple(sequence.tokens[start:]), order)
