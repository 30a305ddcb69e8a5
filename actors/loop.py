"""What the two actors share: a thread that steps, a link to the peer, and a record of the steps."""

import logging
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import ray

MAX_IN_FLIGHT = 32
LONGEST_SLEEP = 1.0


class Span(NamedTuple):
    name: str
    start: float  # Seconds since the epoch, so that the spans of two processes line up.
    seconds: float
    rows: int


class Loop:
    """Calls `step` over and over in a thread of its own, the only one that touches the actor's state.

    `step` returns the `time.monotonic()` until which there is nothing to do, unless something is posted.
    """

    def __init__(self, step: Callable[[], float]) -> None:
        self.spans: deque[Span] = deque(maxlen=20_000)
        self.busy_seconds = 0.0
        self._step = step
        self._posted: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._beat = time.monotonic()

    @property
    def stuck_seconds(self) -> float:
        return max(time.monotonic() - self._beat, 0)

    def start(self) -> None:
        self._beat = time.monotonic()
        threading.Thread(target=self._run, name="loop", daemon=True).start()

    def post(self, action: Callable[[], None]) -> None:
        """Have the loop's thread do this before its next step."""
        self._posted.put(action)

    def wake(self) -> None:
        """Have the loop take a step, even if it is asleep."""
        self.post(lambda: None)

    @contextmanager
    def span(self, name: str, rows: int) -> Iterator[None]:
        start = time.time()
        yield
        self.spans.append(Span(name, start, time.time() - start, rows))
        self.busy_seconds += max(self.spans[-1].seconds, 0)

    def _run(self) -> None:
        try:
            while True:
                sleep = min(max(self._step() - time.monotonic(), 0), LONGEST_SLEEP)
                self._beat = time.monotonic() + sleep
                self._take_posts(sleep)
                self._beat = time.monotonic()
        except BaseException:
            # The state cannot be trusted any more. The replica starts a new actor, and the streams resume there.
            logging.getLogger(__name__).exception("the loop failed")
            os._exit(1)

    def _take_posts(self, wait: float) -> None:
        try:
            first = self._posted.get(timeout=wait)
        except Empty:
            return
        first()
        for _ in range(self._posted.qsize()):
            self._posted.get()()


class Link:
    """Sends to the peer's `receive` without ever waiting. What a stalled peer would pile up is dropped instead."""

    def __init__(self, peer: Any = None) -> None:
        self._peer = peer
        self._in_flight: list[ray.ObjectRef] = []

    def send(self, message: object) -> None:
        if len(self._in_flight) >= MAX_IN_FLIGHT:
            _, self._in_flight = ray.wait(self._in_flight, num_returns=len(self._in_flight), timeout=0)
        if self._peer is not None and len(self._in_flight) < MAX_IN_FLIGHT:
            # Plain pickle is several times quicker than Ray's own serialiser on small objects.
            self._in_flight.append(self._peer.receive.remote(pickle.dumps(message)))


class Mailbox:
    """Keeps only the newest of the peer's messages."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._newest: Any = None

    def put(self, payload: bytes) -> None:
        message = pickle.loads(payload)
        with self._lock:
            if self._newest is None:
                self._loop.wake()
            if self._newest is None or message.stamp > self._newest.stamp:
                self._newest = message

    def take(self) -> Any:
        with self._lock:
            message, self._newest = self._newest, None
        return message
