"""The server's scheduler and planner in this process, for a tool that needs no server.

The two take turns in one thread. No message is lost and no time passes, so nothing depends on the machine's speed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foredraft.decoding.batch import CacheSize
from foredraft.decoding.control.controller import Controller
from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.output import Delta
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DrafterCosts, Guess, Sync
from foredraft.decoding.request import Request
from foredraft.decoding.target.job import Job
from foredraft.decoding.target.scheduler import Scheduler
from foredraft.models.memory import empty_cache, states_for
from foredraft.models.runner import Runner
from foredraft.models.sampling.propose import propose
from foredraft.models.sampling.sampler import ProcessedLogits, Sampler
from foredraft.models.sampling.verify import verify

# Made-up costs, which only set the size of a prompt's chunks: about 300 rows for the target, or 80 while other
# requests decode, and 50 for the drafter. With small chunks, requests for one prompt find it in the prefix cache.
ROW_SECONDS = 0.005
DRAFTER_COSTS = DrafterCosts(per_prompt_token=0.001)
_NOW = 0.0


class Progress(NamedTuple):
    """What one pass did for one request."""

    job: Job
    delta: Delta


def cache_for(runner: Runner, pages: int, max_running: int) -> PagePool:
    """Gives the runner a new cache, and returns its pool."""
    return empty_cache(runner, CacheSize(pages, states_for(runner, max_running)))


class LocalEngine:
    """Runs requests to their end, a pass for each call of `step`."""

    def __init__(
        self,
        target: Runner,
        pages: int,
        max_running: int,
        planner: Planner | None = None,
        drafter: Runner | None = None,
    ) -> None:
        """A `planner` with no `drafter` gives only hints. Its pool is from `cache_for`."""
        self._target, self._planner, self._drafter = target, planner, drafter
        controller = Controller(CostTable({1: ROW_SECONDS, 2: 2 * ROW_SECONDS}), shares_device=True)
        self._scheduler = Scheduler(
            cache_for(target, pages, max_running), controller, max_running, target.shape.vocab_size
        )
        if planner:
            self._scheduler.channel.reconnect(incarnation=0, context_length=planner.context_length)

    @property
    def busy(self) -> bool:
        """Whether any request has not ended."""
        admission = self._scheduler.admission
        return bool(admission.running or admission.waiting)

    def submit(self, request: Request, sampler: Sampler) -> None:
        self._scheduler.submit(request, request.output, sampler)

    def cancel(self, request_id: str) -> None:
        self._scheduler.cancel(request_id)

    def step(self) -> list[Progress]:
        """Run the target's next pass, after any drafting that it waits for. Only while `busy`."""
        jobs: list[Job] = []
        while not jobs:
            jobs = self._scheduler.plan(_NOW)
            if sync := self._scheduler.sync(jobs, _NOW):
                self._draft(sync)
            elif not jobs:
                raise RuntimeError("no request can run: there are too few pages")
        seconds = ROW_SECONDS * sum(job.rows for job in jobs)
        deltas = self._scheduler.record(jobs, verify(self._target, jobs), seconds)
        job_by_id = {job.sequence.request.id: job for job in jobs}
        return [Progress(job_by_id[delta.request_id], delta) for delta in deltas]

    def _draft(self, sync: Sync) -> None:
        """Have the drafter do all that `sync` asks for, and hand its answer to the scheduler."""
        assert self._planner is not None
        self._planner.receive(sync)
        while step := self._planner.plan():
            self._planner.record(step, self._propose(step))
        if drafts := self._planner.report(next_step=None, last_step=None):
            self._scheduler.receive(drafts, _NOW)

    def _propose(self, step: Step) -> list[list[Guess] | Exception]:
        assert self._drafter is not None
        return propose(self._drafter, step, self._target.shape.vocab_size)


class RecordingSampler(Sampler):
    """A request's sampler that also keeps the raw logits of each position that it is given."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._rows: list[np.ndarray] = []

    def take_rows(self) -> list[np.ndarray]:
        """The logits since the last call, each float32 [vocabulary]."""
        rows, self._rows = self._rows, []
        return rows

    def process(self, raw: np.ndarray, text: Sequence[int], path: Sequence[int]) -> ProcessedLogits:
        self._rows.append(raw.copy())  # A view would keep the logits of the whole pass alive.
        return super().process(raw, text, path)

    def row_sampling(self, text: Sequence[int], path: Sequence[int]) -> None:
        return None  # So a GPU sends the logits, and does not sample them itself.
