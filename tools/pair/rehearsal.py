"""One reply from the server's own scheduler and planner, in the time that a server would take for it.

The two models take turns in this thread, and each pass is timed. Each has a clock that its own passes advance, so a
drafter with a device of its own works while the target does, as far as the clocks can tell.
"""

import time
from collections import deque
from math import inf
from typing import NamedTuple

from foredraft.decoding.control.estimates import MESSAGING_SECONDS
from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.errors import ForedraftError
from foredraft.decoding.output import Token
from foredraft.decoding.protocol import Drafts
from foredraft.decoding.request import Request
from foredraft.decoding.target.scheduler import Scheduler
from foredraft.models.drafters.source import DraftSource
from foredraft.models.runner import Runner
from foredraft.models.sampling.sampler import Sampler
from foredraft.models.sampling.verify import verify


class Run(NamedTuple):
    tokens: list[Token]
    passes: int
    seconds: float  # From the first token to the last.


class Rehearsal:
    """One target and one drafter, with a clock for each."""

    def __init__(self, target: Runner, scheduler: Scheduler, source: DraftSource, planner: Planner) -> None:
        self._target, self._scheduler, self._source, self._planner = target, scheduler, source, planner
        self._shares_device = scheduler.controller.estimates.shares_device
        self._now = self._drafter_now = 0.0
        self._in_flight: deque[tuple[float, Drafts]] = deque()  # With the time when each reaches the target.
        self._last_step: Step | None = None
        scheduler.channel.reconnect(incarnation=0, context_length=planner.context_length)

    def run(self, request: Request) -> Run:
        scheduler, tokens, first_token_at = self._scheduler, list[Token](), inf
        scheduler.submit(request, (), Sampler(request))
        while True:
            while self._in_flight and self._in_flight[0][0] <= self._now:
                scheduler.receive(self._in_flight.popleft()[1], self._now)
            jobs = scheduler.plan(self._now)
            if sync := scheduler.sync(jobs, self._now):
                self._planner.receive(sync)
            self._drafter_now = max(self._drafter_now, self._now)
            if not jobs:
                self._wait_for_drafts()
                continue

            started = time.perf_counter()
            verdicts = verify(self._target, jobs)
            seconds = time.perf_counter() - started
            self._draft_during_pass(seconds)
            for delta in scheduler.record(jobs, verdicts, seconds):
                if delta.error:
                    raise ForedraftError(f"the target cannot go on: {delta.error}")
                tokens += delta.tokens
                first_token_at = min(first_token_at, self._now)
                if delta.last:
                    return Run(tokens, delta.stats.target_passes, self._now - first_token_at)

    def _draft_during_pass(self, seconds: float) -> None:
        """Move the target's clock on by a pass. On a shared device, all that the drafter does meanwhile adds to it."""
        while (self._shares_device or self._drafter_now < self._now + seconds) and self._draft():
            pass
        self._now = (self._drafter_now if self._shares_device else self._now) + seconds

    def _wait_for_drafts(self) -> None:
        """Move the target's clock on to the drafter's next message, or to when it gives up."""
        while not self._in_flight and self._draft():
            pass
        arrival = self._in_flight[0][0] if self._in_flight else inf
        # On a shared device the drafter's steps have taken the target's time, even if it would not have waited.
        self._now = max(min(arrival, self._scheduler.wake_at), self._drafter_now if self._shares_device else self._now)
        if self._now == inf:
            raise ForedraftError("the request cannot run: there are too few pages")

    def _draft(self) -> bool:
        """A turn of the drafter's loop. Returns whether it had a step to run."""
        started, planner = time.perf_counter(), self._planner
        step = planner.plan()
        if drafts := planner.report(step, self._last_step):
            self._in_flight.append((self._drafter_now + MESSAGING_SECONDS, drafts))
        self._last_step = step
        if step:
            planner.record(step, self._source.propose(step, False, lambda: None))
            planner.observe_step(step, time.perf_counter() - started)
        self._drafter_now += time.perf_counter() - started
        return step is not None
