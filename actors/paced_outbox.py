"""The target's deltas on their way to the replica, which polls for them from another thread."""

import threading
import time
from collections.abc import Sequence

from foredraft.decoding.output import Delta, Outbox

# A delta becomes a message to a client, which costs the fronts far more than a token in it does. So a poll that took
# n deltas is followed by a pause of n times the first of these, in which tokens pile up.
PAUSE_SECONDS_PER_DELTA = 0.001
LONGEST_PAUSE_SECONDS = 0.05


class PacedOutbox:
    """Joins tokens when there are many streams. A request's first delta and its last never wait."""

    def __init__(self) -> None:
        self._outbox = Outbox()
        self._urgent: set[str] = set()  # Ids of requests.
        self._pause_ends = 0.0
        self._changed = threading.Condition()

    def add(self, deltas: Sequence[Delta]) -> None:
        with self._changed:
            self._outbox.add(deltas)
            self._urgent.update(each.request_id for each in deltas if each.last or each.stats.target_passes <= 1)
            if self._urgent or time.monotonic() >= self._pause_ends:
                self._changed.notify()

    def take(self, timeout: float) -> tuple[Delta, ...]:
        """Wait for deltas that are due, for at most `timeout` beyond the pause."""
        with self._changed:
            self._changed.wait_for(lambda: self._urgent, self._pause_ends - time.monotonic())
            if self._urgent and time.monotonic() < self._pause_ends:
                deltas = self._outbox.take(self._urgent)
            else:
                self._changed.wait_for(lambda: self._outbox, timeout)
                deltas = self._outbox.take()
                pause = min(PAUSE_SECONDS_PER_DELTA * len(deltas), LONGEST_PAUSE_SECONDS)
                self._pause_ends = time.monotonic() + pause
            self._urgent.clear()
            return deltas
