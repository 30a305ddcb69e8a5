"""The target's end of the protocol: what to send to the drafter and when, and which of its messages to believe."""

from collections.abc import Callable, Iterable, Mapping
from math import inf
from typing import Any

from foredraft.decoding.protocol import NEVER, Draft, DraftParams, Drafts, Features, Stamp, Sync, Update
from foredraft.decoding.target.sequence import Sequence

RESEND_SECONDS = 0.1
# Features wait in the target's pages, so these three bound all that is ever on its way to the drafter.
MAX_FEATURES_PER_REQUEST, MAX_FEATURES_PER_SYNC = 512, 1024  # Positions, in one `Sync`.
MAX_UNANSWERED = 4  # Syncs. Later ones carry no features.

ReadFeatures = Callable[[list[int], range], Any]  # From a text's pages and some positions to an array of their rows.


class DrafterChannel:
    """Builds each `Sync` and takes in `Drafts`. The actor does the sending."""

    def __init__(self, incarnation: int, read_features: ReadFeatures | None = None) -> None:
        self.context_length = 0  # The drafter's, which may be shorter than the target's; 0 while there is no drafter.
        self.unanswered_since = inf  # When the first `Sync` after the drafter's last message was sent.
        self.resend_at = inf  # When a `Sync` is due even without news, in case the last one or its answer was lost.
        self._last_sent = Stamp(incarnation, 0)
        self._last_received = NEVER
        self._last_answered = 0  # The number of the newest `Sync` that the drafter is known to have.
        self._read_features = read_features
        # What the last `Sync` said, by key: where the text ended, where its features ended, and how to draft.
        self._sent_state: dict[int, tuple[int, int, DraftParams]] | None = None

    @property
    def connected(self) -> bool:
        return self.context_length > 0

    def reconnect(self, incarnation: int, context_length: int) -> bool:
        """Turn to this incarnation of the drafter, whose context is 0 while it starts.

        Calls come in any order, so an outdated one is ignored. Returns whether this one was news.
        """
        if (incarnation, context_length) <= (self._last_received.incarnation, self.context_length):
            return False
        self._last_received = Stamp(incarnation, 0)
        self.context_length = context_length
        self._sent_state = None
        self.resend_at = self.unanswered_since = inf
        return True

    def receive(self, message: Drafts, sequences: Iterable[Sequence], now: float) -> bool:
        """Hand each sequence its draft. Returns False, having done nothing, if the message is outdated."""
        if message.stamp <= self._last_received or not self.connected:
            return False
        self._last_received = message.stamp
        # An answer to an earlier incarnation of the target has keys that mean nothing to this one.
        answers_us = message.answers.incarnation == self._last_sent.incarnation
        drafts = message.drafts if answers_us else {}
        declined = message.declined if answers_us else frozenset()
        self._last_answered = message.answers.number if answers_us else 0
        for sequence in sequences:
            draft = drafts.get(sequence.key)
            if sequence.undrafted or sequence.key in declined or (draft and not _fits_the_text(draft, sequence)):
                sequence.stop_drafting()
                continue
            if _got_on_with_the_prompt(sequence.draft, draft):
                sequence.waiting_since = now
            sequence.draft = draft
        self.unanswered_since = inf
        if message.answers != self._last_sent:
            self.resend_at = min(self.resend_at, now + RESEND_SECONDS)
        elif not self._sent_state:
            self.resend_at = inf  # The drafter is known to be empty, and nothing is awaited from it.
        return True

    def sync(self, params: Mapping[Sequence, DraftParams], now: float) -> Sync | None:
        """The message that asks for drafts for these requests, or None if it would be a repeat that is not yet due."""
        if not self.connected:
            return None
        due = self._features_due(params)
        state = {s.key: (len(s.tokens), due[s].stop if s in due else 0, params[s]) for s in params}
        if state == self._sent_state and now < self.resend_at:
            return None
        self._sent_state = state
        self._last_sent = self._last_sent.next()
        self.resend_at = now + RESEND_SECONDS
        self.unanswered_since = min(self.unanswered_since, now)
        return Sync(self._last_sent, {s.key: self._update(s, params[s], due.get(s)) for s in params})

    def _features_due(self, sequences: Iterable[Sequence]) -> dict[Sequence, range]:
        """The positions whose features to send, for each request. Those that lack the fewest are served first."""
        if not self._read_features or self._last_sent.number - self._last_answered >= MAX_UNANSWERED:
            return {}
        lacking = {
            sequence: range(sequence.draft.features_read, sequence.table.computed)
            for sequence in sequences
            if sequence.draft and sequence.draft.features_read is not None
        }
        due, budget = {}, MAX_FEATURES_PER_SYNC
        for sequence, positions in sorted(lacking.items(), key=lambda item: len(item[1])):
            due[sequence] = positions[: min(budget, MAX_FEATURES_PER_REQUEST)]
            budget -= len(due[sequence])
        return due

    def _update(self, sequence: Sequence, params: DraftParams, features_due: range | None) -> Update:
        """All that the drafter has not acknowledged of one request."""
        features = None
        if features_due and self._read_features:
            features = Features(features_due.start, self._read_features(sequence.table.pages, features_due))
        if sequence.draft:
            request, start = None, sequence.draft.anchor
        else:
            request, start = sequence.request, len(sequence.request.prompt)
        return Update(request, start, tuple(sequence.tokens[start:]), params, features)


def _fits_the_text(draft: Draft, sequence: Sequence) -> bool:
    """Whether the positions that the draft names exist."""
    return 0 <= (draft.features_read or 0) <= draft.anchor <= len(sequence.tokens)


def _got_on_with_the_prompt(before: Draft | None, after: Draft | None) -> bool:
    """Whether the drafter is still reading a long prompt, and has read more of it."""
    if after is None or not after.backlog:
        return False
    return before is None or after.backlog < before.backlog
