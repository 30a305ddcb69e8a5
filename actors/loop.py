"""What the two actors share: a thread that steps, and a record of the steps."""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from foredraft.actors.link import Link

LONGEST_SLEEP_SECONDS = 1.0


class Span(NamedTuple):
    """One pass of a model, for the timeline."""

    name: str
    start: float  # Seconds since the epoch, so that the spans of two processes line up.
    seconds: float
    rows: int


class Loop:
    """Calls `step` over and over in a thread of its own, the only one that touches the actor's state.

    `step` returns the `time.monotonic()` until which there is nothing to do, unless something is posted or the
    peer sends a message.
    """

    def __init__(self, step: Callable[[], float]) -> None:
        self.spans: deque[Span] = deque(maxlen=20_000)
        self.busy_seconds = 0.0
        self.link = Link()
        self._step = step
        self._posted: deque[Callable[[], None]] = deque()
        self._bell = os.eventfd(0)
        self._beat = time.monotonic()

    @property
    def stuck_seconds(self) -> float:
        """How long the current step has been running; 0 while the loop sleeps."""
        return max(time.monotonic() - self._beat, 0)

    def start(self) -> None:
        self._beat = time.monotonic()
        threading.Thread(target=self._run, name="loop", daemon=True).start()

    def post(self, action: Callable[[], None]) -> None:
        """Have the loop's thread do this before its next step."""
        self._posted.append(action)
        self.wake()

    def wake(self) -> None:
        """Have the loop take a step, even if it is asleep."""
        os.eventfd_write(self._bell, 1)

    @contextmanager
    def span(self, name: str, rows: int) -> Iterator[None]:
        start = time.time()
        yield
        self.spans.append(Span(name, start, time.time() - start, rows))
        self.busy_seconds += max(self.spans[-1].seconds, 0)

    def _run(self) -> None:
        try:
            while True:
                sleep = min(max(self._step() - time.monotonic(), 0), LONGEST_SLEEP_SECONDS)
                if sleep:
                    self._beat = time.monotonic() + sleep
                    self._sleep(sleep)
                self._beat = time.monotonic()
                self.link.flush()
                for _ in range(len(self._posted)):
                    self._posted.popleft()()
        except BaseException:
            # The state cannot be trusted any more. The replica starts a new actor, and the streams resume there.
            logging.getLogger(__name__).exception("the loop failed")
            os._exit(1)

    def _sleep(self, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        self.link.watch(poller)
        if (self._bell, select.POLLIN) in poller.poll(1000 * seconds):
            os.eventfd_read(self._bell)
