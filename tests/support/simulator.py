"""The real scheduler, planner, ledger and sampler, in virtual time, with a network that may misbehave.

`TargetHost` and `DrafterHost` stand where the Ray actors do, and `Simulation` where the replica does. Everything
random comes from one seed, so a run replays exactly.
"""

import heapq
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count
from math import inf

from foredraft.cluster.engine.ledger import Ledger
from foredraft.decoding.batch import NO_STATE, CacheSize, StateSizes
from foredraft.decoding.control.controller import Controller
from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.drafter.block_planner import BlockPlanner
from foredraft.decoding.drafter.planner import Planner
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DrafterCosts
from foredraft.decoding.target.scheduler import Scheduler
from foredraft.models.drafters.block.propose import propose_blocks
from foredraft.models.memory import empty_cache
from foredraft.models.sampling.propose import propose
from foredraft.models.sampling.sampler import Sampler
from foredraft.models.sampling.verify import verify

AMPLE_STATES = StateSizes(slots=64, entries=512)


@dataclass(frozen=True)
class Cost:
    """A pass takes `least` seconds, or `row` for each row if that is more."""

    least: float
    row: float

    def __call__(self, rows):
        return max(self.least, self.row * rows) + 0.02 * self.row * rows

    def table(self):
        return CostTable({rows: self(rows) for rows in (1, 2, 3, 4, 5, 6, 8, 12, 24, 64, 256)})


@dataclass(frozen=True)
class World:
    target_cost: Cost = Cost(0.018, 0.0002)
    drafter_cost: Cost = Cost(0.0015, 0.00002)
    shares_device: bool = False  # Then the two models' steps take turns.
    target_pages: int = 512
    drafter_pages: int = 768
    target_states: StateSizes = AMPLE_STATES  # These two only for a model that has a state.
    drafter_states: StateSizes = AMPLE_STATES
    sliding_pages: int | None = None
    max_running: int = 64
    delay: float = 0.0005
    jitter: float = 0.0  # Up to this much more delay, which also reorders.
    loss: float = 0.0
    duplication: float = 0.0


CPU = World(Cost(0.075, 0.02), Cost(0.003, 0.0008), shares_device=True)
HINTS_ONLY = "ngram"  # In place of the drafter's runner.


def _empty_cache(runner, pages, states, sliding_pages=None):
    if runner == HINTS_ONLY:
        return PagePool(pages)
    runner = getattr(runner, "runner", runner)  # A block drafter's.
    return empty_cache(runner, CacheSize(pages, states if any(runner.state_bytes) else NO_STATE, sliding_pages))


def _holds_nothing(pool):
    parts = [pool, *(part for part in vars(pool).values() if isinstance(part, PagePool))]
    return all(part.used == 0 and part.available == part.size for part in parts)


class _Host:
    """A loop that sleeps until it is woken, and takes in its mail only between steps."""

    def __init__(self, simulation, incarnation):
        self.simulation, self.world, self.incarnation = simulation, simulation.world, incarnation
        self.alive, self.busy, self.mail, self.alarm = True, False, [], inf
        self.frozen_until = 0.0
        self.spans = []

    def post(self, action):
        self.mail.append(action)
        self.simulation.after(0, self.wake)

    def wake(self):
        if not self.alive or self.busy:
            return
        if self.simulation.now < self.frozen_until:
            self.set_alarm(self.frozen_until)
            return
        mail, self.mail = self.mail, []
        for action in mail:
            action()
        self.step()

    def set_alarm(self, when):
        if when < self.alarm or self.alarm <= self.simulation.now:
            self.alarm = when
            if when < inf:
                self.simulation.at(when, self.wake)

    def compute(self, seconds, finish):
        simulation, began = self.simulation, self.simulation.now
        start = max(began, simulation.device_free_at) if self.world.shares_device else began
        simulation.device_free_at = end = start + seconds
        self.busy = True
        self.spans.append((start, end))

        def done():
            self.busy = False
            if self.alive:
                finish(end - began)
                self.wake()

        simulation.at(end, done)


class TargetHost(_Host):
    def __init__(self, simulation, incarnation):
        super().__init__(simulation, incarnation)
        self.runner = simulation.target_runner
        pool = _empty_cache(self.runner, self.world.target_pages, self.world.target_states, self.world.sliding_pages)
        controller = Controller(self.world.target_cost.table(), self.world.shares_device)
        read_features = getattr(self.runner, "read", None)
        vocab_size = self.runner.shape.vocab_size
        self.scheduler = Scheduler(pool, controller, self.world.max_running, vocab_size, incarnation, read_features)

    def step(self):
        simulation, scheduler = self.simulation, self.scheduler
        before = set(scheduler.admission.running)
        jobs = scheduler.plan(simulation.now)
        simulation.seen["preemptions"] += len(before - set(scheduler.admission.running))
        if (sync := scheduler.sync(jobs, simulation.now)) and (drafter := simulation.drafter):
            simulation.send(drafter, lambda: drafter.planner.receive(sync))
            if rows := sum(len(update.features.rows) for update in sync.updates.values() if update.features):
                simulation.features_sent.append((simulation.now, rows))
        if not jobs:
            assert scheduler.wake_at > simulation.now, "the target would spin"
            self.set_alarm(scheduler.wake_at)
            return
        if any(simulation.poisonous(job) for job in jobs):
            simulation.kill_target()
            return
        scheduler.anticipate(jobs)
        verdicts = verify(self.runner, jobs)
        simulation.seen["runners-up"] += sum(len(job.forks) for job in jobs)
        uses = [job.segment.state for job in jobs if job.segment.state]
        simulation.seen["replayed entries"] += sum(len(use.replay) for use in uses)
        simulation.passes.append((simulation.now, jobs))

        def finish(seconds):
            assert getattr(self.runner, "agrees_with_its_pages", True), "the target's state is of another text"
            deltas = scheduler.record(jobs, verdicts, seconds)
            simulation.after(self.world.delay, lambda: self.alive and simulation.absorb(deltas))

        self.compute(self.world.target_cost(sum(job.rows for job in jobs)), finish)


class DrafterHost(_Host):
    def __init__(self, simulation, incarnation):
        super().__init__(simulation, incarnation)
        self.runner, self.last = simulation.drafter_runner, None
        pool = _empty_cache(self.runner, self.world.drafter_pages, self.world.drafter_states)
        self.planner = self.make_planner(pool, simulation.make_sampler, incarnation)
        self.context_length = self.planner.context_length

    def make_planner(self, pool, *rest):
        if self.runner == HINTS_ONLY:
            return Planner(pool, None, 1 << 30, *rest)
        return Planner(pool, DrafterCosts.of(self.world.drafter_cost), self.runner.shape.context_length, *rest)

    def step(self):
        simulation, target = self.simulation, self.simulation.target
        step = self.planner.plan()
        if drafts := self.planner.report(step, self.last):
            simulation.send(target, lambda: target.scheduler.receive(drafts, simulation.now, 2 * self.world.delay))
        self.last = step
        if step is None:
            return
        self.planner.anticipate(step)
        results = self.propose(step)
        rows = sum(len(expansion.segment.tokens) for expansion in step.expansions)
        self.compute(self.world.drafter_cost(rows), lambda _: self.planner.record(step, results))

    def propose(self, step):
        results = propose(self.runner, step, self.simulation.target_runner.shape.vocab_size)
        self.simulation.seen["forks"] += sum(expansion.segment.fork is not None for expansion in step.expansions)
        # A wrong page would only make drafts worse, which the text cannot show.
        for expansion, context in zip(step.expansions, getattr(self.runner, "contexts", ()), strict=False):
            text = expansion.tree.tokens + [node.token for node in expansion.path]
            known = [token if token < self.runner.shape.vocab_size else 0 for token in text]
            assert context.tolist() == known[: len(context)], "the drafter read another text"
        return results


class BlockDrafterHost(DrafterHost):
    def make_planner(self, pool, *rest):
        config, cost = self.runner.config, self.world.drafter_cost
        row = (cost(4 * config.block.rows) - cost(config.block.rows)) / 3
        costs = DrafterCosts(max(cost(config.block.rows) - row, 0), row, cost.row)
        return BlockPlanner(pool, costs, config.block, config.shape.context_length, *rest)

    def propose(self, step):
        results = propose_blocks(self.runner, step)
        for block in (expansion for expansion in step.expansions if expansion.segment.outputs):
            self.simulation.seen["blocks"] += 1
            if texts := getattr(self.runner, "texts", None):
                assert texts[block.segment.pages[-1]] == block.tree.tokens, "the drafter read other features"
        return results


@dataclass
class Stream:
    tokens: list
    times: list
    last: object = None  # The newest delta.
    cancelled: bool = False

    @property
    def ids(self):
        return [token.id for token in self.tokens]


class Simulation:
    def __init__(self, target_runner, drafter_runner=None, world=None, seed=0, make_sampler=Sampler):
        self.target_runner, self.drafter_runner, self.world = target_runner, drafter_runner, world or World()
        self.make_sampler, self.random = make_sampler, random.Random(seed)
        self.poisonous = lambda job: False
        self.now, self.device_free_at, self._events, self._order = 0.0, 0.0, [], count()
        self.ledger, self.streams = Ledger(self.world.max_running), defaultdict(lambda: Stream([], []))
        self.seen, self.passes, self.features_sent = Counter(), [], []
        self._drafter_host = BlockDrafterHost if hasattr(drafter_runner, "remember") else DrafterHost
        self._drafter_host = getattr(drafter_runner, "host", self._drafter_host)  # A kind may bring its own.
        self.target = TargetHost(self, 0)
        self.drafter = drafter_runner and self._drafter_host(self, 0)
        self._introduce()

    def at(self, when, action):
        heapq.heappush(self._events, (when, next(self._order), action))

    def after(self, seconds, action):
        self.at(self.now + seconds, action)

    def run(self, requests=(), limit=3600):
        """Until nothing is left to happen. Returns the streams of `requests`."""
        for request in requests:
            self.open(request)
        deadline = self.now + limit
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            assert self.now < deadline, "it never comes to rest"
            action()
        assert not len(self.ledger), "a request never ended"
        assert _holds_nothing(self.target.scheduler.pool), "the target leaked memory"
        if self.drafter:
            assert not self.drafter.planner.trees, "the drafter kept a request"
            assert _holds_nothing(self.drafter.planner.pool), "the drafter leaked memory"
        return [self.streams[request.id] for request in requests]

    def send(self, host, action):
        world = self.world
        for _ in range((self.random.random() >= world.loss) + (self.random.random() < world.duplication)):
            self.after(world.delay + world.jitter * self.random.random() ** 3, lambda: host.post(action))

    def open(self, request):
        self.ledger.open(request)
        self._submit()

    def cancel(self, request_id):
        if request_id in self.ledger:
            self.streams[request_id].cancelled = True
            self.seen["cancellations"] += 1
            if self.ledger.close(request_id):
                self._tell(lambda scheduler: scheduler.cancel(request_id))
            self._submit()

    def absorb(self, deltas):
        for delta in deltas:
            if seen := self.ledger.absorb(delta):
                self._deliver(seen)
            elif not delta.last:
                self._tell(lambda scheduler, request_id=delta.request_id: scheduler.cancel(request_id))
        self._submit()

    def kill_target(self, downtime=0.5):
        if not self.target.alive:
            return
        self.target.alive = False
        self.seen["target restarts"] += 1
        for delta in self.ledger.lose_target():
            self._deliver(delta)

        def restart():
            self.target = TargetHost(self, self.target.incarnation + 1)
            self._introduce()
            self._submit()

        self.after(downtime, restart)

    def kill_drafter(self, downtime=0.5):
        if not self.drafter.alive:
            return
        self.drafter.alive = False
        self.seen["drafter restarts"] += 1
        self._introduce()

        def restart():
            self.drafter = self._drafter_host(self, self.drafter.incarnation + 1)
            self._introduce()

        self.after(downtime, restart)

    def _deliver(self, delta):
        stream = self.streams[delta.request_id]
        stream.tokens += delta.tokens
        stream.times += [self.now] * len(delta.tokens)
        stream.last = delta

    def _introduce(self):
        if drafter := self.drafter:
            context = drafter.context_length if drafter.alive else 0
            incarnation = drafter.incarnation + (not drafter.alive)
            self.target.post(lambda target=self.target: target.scheduler.channel.reconnect(incarnation, context))

    def _submit(self):
        if self.target.alive and (batch := self.ledger.submissions()):
            self._tell(
                lambda scheduler: [scheduler.submit(s.request, s.output, self.make_sampler(s.request)) for s in batch]
            )

    def _tell(self, action):
        """The replica's calls are never lost, but they may overtake each other."""
        target = self.target
        delay = self.world.delay + self.world.jitter * self.random.random() ** 3
        self.after(delay, lambda: target.post(lambda: action(target.scheduler)))
