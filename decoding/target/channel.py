"""The target's end of the protocol."""

from collections.abc import Callable, Iterable, Mapping
from math import inf
from typing import Any

from foredraft.decoding.protocol import NEVER, DraftParams, Drafts, Features, Stamp, Sync, Update
from foredraft.decoding.target.sequence import Sequence

RESEND_SECONDS = 0.1
# Features wait in the pages, so these bound all that is ever on its way to a block drafter.
BACKLOG_ROWS, SYNC_ROWS = 512, 1024  # In one `Sync`: for one request, and for all.
MAX_UNANSWERED = 4  # Syncs. Later ones carry no features.

ReadFeatures = Callable[[list[int], range], Any]  # From a text's pages and some of its positions.


class DrafterChannel:
    def __init__(self, incarnation: int, read_features: ReadFeatures | None = None) -> None:
        self.context_length = 0  # The drafter's, which may be the shorter one; 0 while there is no drafter.
        self.unanswered_since = inf
        self.resend_at = inf
        self._sent = Stamp(incarnation, 0)
        self._heard = NEVER
        self._answered = 0  # The number of the newest `Sync` that the drafter is known to have.
        self._read_features = read_features
        # Of the last `Sync`: where each text and its features ended, and its order.
        self._told: dict[int, tuple[int, int, DraftParams]] | None = None

    def receive(self, message: Drafts, sequences: Iterable[Sequence], now: float) -> bool:
        """Hand each sequence its draft, unless the message is outdated."""
        if message.stamp <= self._heard or not self.context_length:
            return False
        self._heard = message.stamp
        # Keys mean nothing to another incarnation of the target.
        ours = message.answers.incarnation == self._sent.incarnation
        drafts, self._answered = (message.drafts, message.answers.number) if ours else ({}, 0)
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

    def reconnect(self, incarnation: int, context_length: int) -> bool:
        """The drafter has died, or its successor is up. Returns whether that is news, as calls come in any order."""
        if (incarnation, context_length) <= (self._heard.incarnation, self.context_length):
            return False
        self._heard, self.context_length = Stamp(incarnation, 0), context_length
        self._told, self.resend_at, self.unanswered_since = None, inf, inf
        return True

    def sync(self, orders: Mapping[Sequence, DraftParams], now: float) -> Sync | None:
        """The message to send now, if there is news or the last one may have been lost."""
        due = self._features_due(orders)
        state = {s.key: (len(s.tokens), due.get(s, range(0)).stop, order) for s, order in orders.items()}
        if not self.context_length or (state == self._told and now < self.resend_at):
            return None
        self._told, self.resend_at = state, now + RESEND_SECONDS
        self._sent = self._sent._replace(number=self._sent.number + 1)
        self.unanswered_since = min(self.unanswered_since, now)
        return Sync(self._sent, {s.key: self._update(s, order, due.get(s)) for s, order in orders.items()})

    def _features_due(self, sequences: Iterable[Sequence]) -> dict[Sequence, range]:
        """The positions to send for each request. Those that lack the fewest are served first."""
        if not self._read_features or self._sent.number - self._answered >= MAX_UNANSWERED:
            return {}
        lacking = {
            sequence: range(draft.features, sequence.table.computed)
            for sequence in sequences
            if (draft := sequence.draft) and draft.features is not None
        }
        budget = SYNC_ROWS
        for sequence, positions in sorted(lacking.items(), key=lambda item: len(item[1])):
            lacking[sequence] = positions[: min(budget, BACKLOG_ROWS)]
            budget -= len(lacking[sequence])
        return lacking

    def _update(self, sequence: Sequence, order: DraftParams, due: range | None) -> Update:
        draft, features = sequence.draft, None
        if due and self._read_features:
            features = Features(due.start, self._read_features(sequence.table.pages, due))
        start = draft.anchor if draft else len(sequence.request.prompt)
        return Update(None if draft else sequence.request, start, tuple(sequence.tokens[start:]), order, features)
