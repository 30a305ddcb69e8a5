"""The real `Engine` and `Supervisor` over actors that are coroutines, with no Ray and no model. Use in virtual time.

The fakes fail as Ray's actors do, with Ray's exceptions. To try a new fault, either do it to an actor that runs
(`die`, `freeze`, `worker.stall`), or put a function in `FakeLauncher.faults` to do it to one that is being launched.
"""

import asyncio
import inspect
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

from ray.exceptions import ActorDiedError, RayTaskError

from foredraft.actors.loop import Span
from foredraft.actors.reports import Door, DrafterInfo, Meeting, Report, Site, TargetInfo
from foredraft.cluster.config import Config
from foredraft.cluster.engine.engine import Engine
from foredraft.decoding.batch import PAGE_SIZE, CacheSize
from foredraft.decoding.output import Delta, Finish, Outbox, Stats, Token
from foredraft.decoding.request import Request, Sampling
from support.virtual_time import now

HOP_SECONDS = 0.001
LOAD_SECONDS = 10
PASS_SECONDS = 0.1
DRAFTER_PAGE_BYTES = 4096
DRAFTER_CONTEXT = 256


def text(seed, length):
    """What the fake target writes. No two tokens are alike, so one that is lost or repeated shows."""
    return [1000 * seed + position for position in range(length)]


async def forever(*arguments):
    await asyncio.Event().wait()


class Worker:
    """The object inside a fake actor."""

    def __init__(self, actor):
        self.actor = actor
        self._stalled_at = None

    def stall(self):
        """Its loop is stuck, but polls are still answered."""
        self._stalled_at = now()

    def recover(self):
        self._stalled_at = None

    @property
    def _stuck_seconds(self):
        return 0 if self._stalled_at is None else now() - self._stalled_at


class FakeTarget(Worker):
    """Each pass gives one token to each of the first `max_running` requests."""

    def __init__(self, actor):
        super().__init__(actor)
        self.fingerprint = "fp-fake"
        self.free_pages = 50
        self.requests = {}  # By id: the request, its output, and how many passes it has had here.
        self.drafter = None
        self._outbox, self._has_news = Outbox(), asyncio.Event()

    def convene(self, addresses):
        return Meeting("a venue", addresses)

    async def load(self, choice, meeting, drafter):
        await asyncio.sleep(LOAD_SECONDS)

    def start(self, max_running, cache, shares_device, drafter_page_bytes):
        self._max_running = max_running
        if not isinstance(cache, CacheSize):
            cache = CacheSize(cache // PAGE_SIZE if cache else self.free_pages)
        self.pages = cache.pages
        self.actor.run(self._loop())
        return TargetInfo(320, 512, cache, self.fingerprint, 1, True, "cpu", "float32", "fake", None)

    def connect(self, drafter, incarnation):
        self.drafter = drafter

    def submit(self, submissions):
        for each in submissions:
            assert each.request.id not in self.requests
            self.requests[each.request.id] = SimpleNamespace(request=each.request, output=list(each.output), passes=0)

    def cancel(self, request_id):
        self.requests.pop(request_id, None)

    async def poll(self, timeout):
        timer = asyncio.get_running_loop().call_later(timeout, self._has_news.set)
        await self._has_news.wait()
        timer.cancel()
        self._has_news.clear()
        running = min(len(self.requests), self._max_running)
        return Report(self._stuck_seconds, pages_used=running, running=running, deltas=self._outbox.take())

    def spans(self):
        return [Span("verify", 2.0, 0.5, 3)]

    def publish(self, *deltas):
        self._outbox.add(deltas)
        self._has_news.set()

    async def _loop(self):
        while True:
            await asyncio.sleep(PASS_SECONDS)
            batch = list(self.requests.values())[: self._max_running]
            if self._stalled_at is not None or self.actor.frozen or not batch:
                continue
            if self.actor.launcher.crashes_on({each.request.id: len(each.output) for each in batch}):
                return self.actor.die()
            self.publish(*map(self._advance, batch))

    def _advance(self, running):
        request, output = running.request, running.output
        output.append(text(request.sampling.seed, len(output) + 1)[-1])
        running.passes += 1
        finish = Finish.LENGTH if len(output) == request.max_tokens else None
        if finish:
            del self.requests[request.id]
        return Delta(request.id, (Token(output[-1]),), Stats(target_passes=running.passes), finish)


class FakeDrafter(Worker):
    async def load(self, name, device, threads, target):
        await asyncio.sleep(LOAD_SECONDS)
        return DRAFTER_PAGE_BYTES

    def start(self, target_name, vocab_size, pages_of_target, shares_device, host):
        self.info = DrafterInfo(DRAFTER_CONTEXT, Door(host, self.actor.incarnation, b"secret"))
        return self.info

    async def poll(self, timeout):
        await asyncio.sleep(timeout)
        return Report(self._stuck_seconds)

    def spans(self):
        return [Span("draft", 2.1, 0.1, 1)]


class FakeFollower(Worker):
    async def follow(self, choice, meeting, rank):
        await forever()


class _Reference:
    """Like Ray's ObjectRef: the call goes on if its waiter is cancelled, and nobody has to look at its result."""

    def __init__(self, call):
        self._call = call

    def __await__(self):
        yield from asyncio.wait([self._call]).__await__()
        if self._call.cancelled():
            raise ActorDiedError
        return self._call.result()


@dataclass
class Call:
    method: str
    arguments: tuple
    at: float


class FakeActor:
    """Both Ray's handle and the process behind it."""

    def __init__(self, launcher, kind, incarnation):
        self.launcher, self.incarnation, self.launched_at = launcher, incarnation, now()
        self.where = Site("node-a", "10.0.0.1", None, None)
        self.alive = True
        self.killed_at = None  # By the supervisor.
        self.frozen = False
        self.calls = []
        self.delays = {}  # By method: how much longer than usual its next call is on the way.
        self._tasks = set()
        self.worker = kind(self)
        self.call = SimpleNamespace(remote=lambda *call: _Reference(self.run(self._call(*call))))
        self.site = SimpleNamespace(remote=lambda: _Reference(self.run(self._site())))

    def called(self, method):
        return [call for call in self.calls if call.method == method]

    def die(self):
        self.alive = False
        for task in self._tasks:
            task.cancel()

    def freeze(self):
        """Nothing is answered any more: the process is stopped, or Ray has no node to start it on."""
        self.frozen = True

    def run(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        if not self.alive:
            task.cancel()
        return task

    def _forget(self, task):
        self._tasks.remove(task)
        if not task.cancelled() and isinstance(error := task.exception(), AssertionError | TypeError):
            raise error  # The fake was misused, which must fail the test even if nobody awaits this call.

    async def _hop(self, seconds=HOP_SECONDS):
        await asyncio.sleep(seconds)
        if self.frozen:
            await forever()

    async def _site(self):
        await self._hop()
        return self.where

    async def _call(self, method, *arguments):
        await self._hop(HOP_SECONDS + self.delays.pop(method, 0))
        self.calls.append(Call(method, arguments, now()))
        result = getattr(self.worker, method)(*arguments)
        if inspect.isawaitable(result):
            result = await result
        await self._hop()
        return result


def raising(method, error):
    """A fault: that method of the worker raises."""

    def fail(*arguments):
        raise RayTaskError(method, "a traceback", error).as_instanceof_cause()

    return lambda actor: setattr(actor.worker, method, fail)


def dying_in(method):
    async def die(actor):
        actor.die()
        await forever()

    return lambda actor: setattr(actor.worker, method, lambda *arguments: die(actor))


def hanging_in(method):
    return lambda actor: setattr(actor.worker, method, forever)


class FakeLauncher:
    def __init__(self, ranks=1):
        self.targets, self.followers, self.drafters = [], [], []  # Every actor so far, oldest first.
        # By role: what is done to the next actors as they are launched, one item each. None leaves one alone.
        self.faults = {"target": [], "follower": [], "drafter": []}
        self.crashes_on = lambda batch: False  # Given each running request's length by its id.
        self.reserved = False
        self._ranks = ranks

    @property
    def not_killed(self):
        return [actor for actor in (*self.targets, *self.followers, *self.drafters) if actor.killed_at is None]

    async def reserve(self):
        self.reserved = True

    def release(self):
        self.reserved = False

    def launch_target(self, incarnation):
        first = self._launch("target", FakeTarget, self.targets, incarnation)
        return [first, *(self._launch("follower", FakeFollower, self.followers, None) for _ in range(1, self._ranks))]

    def launch_drafter(self, incarnation):
        return [self._launch("drafter", FakeDrafter, self.drafters, incarnation)]

    def kill(self, actor):
        actor.killed_at = now()
        actor.die()

    def _launch(self, role, kind, launched, incarnation):
        assert self.reserved
        launched.append(actor := FakeActor(self, kind, incarnation))
        if self.faults[role] and (fault := self.faults[role].pop(0)):
            fault(actor)
        return actor


def unstarted(faults=None, **settings):
    """An engine, and the launcher of its fake actors."""
    config = Config(**{"target": "large", "drafter": "small"} | settings)
    launcher = FakeLauncher(config.tensor_parallel)
    launcher.faults |= {role: list(planned) for role, planned in (faults or {}).items()}
    return Engine(config, launcher), launcher


@asynccontextmanager
async def started(faults=None, **settings):
    """The same, started. Closing the engine must leave no actor, no hardware and no task."""
    before = asyncio.all_tasks()
    engine, launcher = unstarted(faults, **settings)
    await engine.start()
    await asyncio.sleep(10 * HOP_SECONDS)  # For the actors to be told of each other.
    try:
        yield engine, launcher
    finally:
        await engine.close()
    await asyncio.sleep(1)
    assert not launcher.not_killed and not launcher.reserved
    assert asyncio.all_tasks() <= before


class Stream:
    """One request, read in the background."""

    def __init__(self, engine, seed, length=50):
        self.id, self.expected = f"request {seed}", text(seed, length)
        self.ids, self.stats = [], None
        self.task = asyncio.create_task(self._read(engine, Request(self.id, (1,), length, Sampling(seed))))

    async def _read(self, engine, request):
        async with aclosing(engine.generate([request])) as deltas:
            async for delta in deltas:
                self.ids += [token.id for token in delta.tokens]
                self.stats = delta.stats

    async def is_whole(self):
        """Waits for its end, and raises its error if it has one."""
        await self.task
        return self.ids == self.expected


async def midway(engine, count=3, length=50):
    """Streams that have had a few tokens, and have many to go."""
    streams = [Stream(engine, seed, length) for seed in range(1, count + 1)]
    await asyncio.sleep(5 * PASS_SECONDS)
    assert 0 < len(streams[0].ids) < length
    return streams


async def all_whole(streams):
    return all([await stream.is_whole() for stream in streams])
