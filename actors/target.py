"""The target's loop: plan, launch, tell the drafter and the replica, judge, record."""

import gc
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from socket import socket

from foredraft.actors.arrivals import Arrivals
from foredraft.actors.compiler import compiler_for
from foredraft.actors.dialing import Dialer
from foredraft.actors.loop import Loop, Span
from foredraft.actors.paced_outbox import PacedOutbox
from foredraft.actors.reports import DrafterInfo, Meeting, ModelChoice, Report, TargetInfo
from foredraft.decoding.batch import PAGE_SIZE, CacheSize
from foredraft.decoding.control.controller import Controller
from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.errors import first_line
from foredraft.decoding.output import Delta, Stats
from foredraft.decoding.request import Request, Submission
from foredraft.decoding.target.channel import ReadFeatures
from foredraft.decoding.target.job import Job
from foredraft.decoding.target.scheduler import Scheduler
from foredraft.models.advice import UNUSED_MTP_HEAD
from foredraft.models.drafters.features import FeatureStore
from foredraft.models.drafters.kinds import taps_of
from foredraft.models.loading import load_target
from foredraft.models.memory import DraftingBytes, empty_cache, target_cache
from foredraft.models.ranks.mirror import Leader
from foredraft.models.ranks.ranks import Ranks
from foredraft.models.ranks.rendezvous import open_store
from foredraft.models.sampling.noise import SAMPLER_VERSION
from foredraft.models.sampling.sampler import warm_up
from foredraft.models.sampling.verify import verify
from foredraft.models.timing import time_passes


class Target:
    """The target actor. Ray's threads call it in any order, and only pass messages to and from the loop."""

    def __init__(self, incarnation: int) -> None:
        self._incarnation = incarnation
        self._loop = Loop(self._step)
        self._dialer: Dialer | None = None
        self._unpublished: list[Delta] = []  # Of the last pass, until the next has been launched.
        self._outbox = PacedOutbox()
        self._read_features: ReadFeatures | None = None
        self._feature_page_bytes = 0

    def convene(self, addresses: tuple[str, ...]) -> Meeting:
        """Open the place where the ranks of a divided target meet. This one is the first of them."""
        self._store, venue = open_store(addresses[0], os.environ.get("RAY_TMPDIR"))
        return Meeting(venue, addresses)

    def load(self, choice: ModelChoice, meeting: Meeting | None, drafter: str | None) -> None:
        """Loads the model, together with its other ranks, so that its passes also give what `drafter` reads."""
        self._device = choice.device
        ranks = Ranks(self._store, 0, meeting.addresses, choice.device) if meeting else None
        taps = taps_of(drafter, choice.name)
        model = load_target(**vars(choice), group=ranks, taps=taps)

        runner = model.runner
        self._size_cache: Callable[..., CacheSize] = partial(target_cache, runner)
        if ranks:
            runner = Leader(runner, ranks)
            self._size_cache = runner.target_cache
        if taps:
            runner = FeatureStore(runner, model.feature_width, taps.have_any_range)
            self._read_features, self._feature_page_bytes = runner.read, runner.feature_page_bytes
        advice = [model.advice, UNUSED_MTP_HEAD if model.has_mtp_head and drafter is None else None]
        self._model = replace(model, runner=runner, advice="\n".join(filter(None, advice)) or None)
        compiler = compiler_for(choice.name, runner.shape.vocab_size)
        self._arrivals = Arrivals(compiler, on_ready=self._loop.wake, on_failure=self._fail)
        warm_up()

    def start(
        self, max_running: int, cache: int | CacheSize | None, shares_device: bool, drafter_page_bytes: int = 0
    ) -> TargetInfo:
        """Time the passes, make the cache and start the loop.

        It is apart from `load`, so that time and memory are measured once the drafter has loaded too. `cache` is the
        setting `kv_cache_tokens`, or after a restart the size that the lost target had.
        """
        model, runner = self._model, self._model.runner
        controller = Controller(CostTable(time_passes(runner)), shares_device)
        drafting = DraftingBytes(self._feature_page_bytes, drafter_page_bytes if shares_device else 0)
        size = self._size_cache(self._device, max_running, cache, drafting)
        pool, vocab_size = empty_cache(runner, size), runner.shape.vocab_size
        self._scheduler = Scheduler(pool, controller, max_running, vocab_size, self._incarnation, self._read_features)
        gc.freeze()  # Else each full collection walks all of torch and transformers, and stalls a pass.
        self._loop.start()
        return TargetInfo(
            vocab_size=vocab_size,
            context_length=min(runner.shape.context_length, pool.size * PAGE_SIZE),
            cache=size,
            fingerprint=model.fingerprint,
            sampler_version=SAMPLER_VERSION,
            invariant=model.invariant,
            device=self._device,
            dtype=model.dtype,
            kernels=runner.kernels,
            warning=model.warning,
            advice=model.advice,
            former_fingerprints=model.former_fingerprints,
        )

    def connect(self, drafter: DrafterInfo | None, incarnation: int) -> None:
        """Turn to that incarnation of the drafter, which is None while it is being started."""
        self._loop.post(lambda: self._turn_to(drafter, incarnation))

    def submit(self, submissions: list[Submission]) -> None:
        for submission in submissions:
            self._arrivals.add(submission)

    def cancel(self, request_id: str) -> None:
        """Drop a request. It is in no pass after the one that is running or being planned."""
        self._arrivals.cancel(request_id)
        self._loop.post(lambda: self._scheduler.cancel(request_id))

    def poll(self, timeout: float) -> Report:
        """The new tokens and the loop's figures, as soon as any tokens are due or `timeout` has passed."""
        deltas = self._outbox.take(timeout)
        return Report(
            stuck_seconds=self._loop.stuck_seconds,
            pages_used=self._scheduler.pool.load,
            running=len(self._scheduler.admission.running),
            deltas=deltas,
            busy_seconds=self._loop.busy_seconds,
            judged=tuple(self._scheduler.judged),
            kept=tuple(self._scheduler.kept),
        )

    def spans(self) -> list[Span]:
        return list(self._loop.spans)

    def _turn_to(self, drafter: DrafterInfo | None, incarnation: int) -> None:
        if not self._scheduler.channel.reconnect(incarnation, drafter.context_length if drafter else 0):
            return
        if self._dialer:
            self._dialer.cancel()
        self._loop.link.close()
        self._dialer = None
        if drafter:

            def attach(connection: socket) -> None:
                if dialer is self._dialer:
                    self._loop.link.attach(connection, on_loss=dialer.dial)
                else:
                    connection.close()

            dialer = Dialer(drafter.door, self._incarnation, lambda made: self._loop.post(partial(attach, made)))
            self._dialer = dialer
            dialer.dial(pause=0)

    def _fail(self, request: Request, error: BaseException) -> None:
        self._outbox.add([Delta(request.id, (), Stats(), error=first_line(error))])

    def _step(self) -> float:
        scheduler = self._scheduler
        # A request in the scheduler has its own copy of the prompt, so the back of the queue stays outside.
        for submission, sampler in self._arrivals.take(scheduler.admission.room):
            scheduler.submit(submission.request, submission.output, sampler)
        now = time.monotonic()
        if drafts := self._loop.link.receive():
            scheduler.receive(drafts, now, self._loop.link.round_trip_seconds())
        jobs = scheduler.plan(now)
        if not jobs:
            self._meanwhile(jobs, now)
            return scheduler.wake_at
        name = "prefill" if any(job.prefill for job in jobs) else "verify"
        with self._loop.span(name, sum(job.rows for job in jobs)):
            verdicts = verify(self._model.runner, jobs, meanwhile=partial(self._meanwhile, jobs, now))
        self._unpublished += scheduler.record(jobs, verdicts, time.monotonic() - now)
        return now

    def _meanwhile(self, jobs: list[Job], now: float) -> None:
        """What can wait until a device has begun on `jobs`. The drafter comes first, as it has the least time."""
        if sync := self._scheduler.sync(jobs, now):
            self._loop.link.send(sync)
        if self._unpublished:
            self._outbox.add(self._unpublished)
            self._unpublished = []
        self._scheduler.anticipate(jobs)
