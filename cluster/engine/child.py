"""One of the replica's two models, as the replica sees it: an actor, and its followers if the model is divided.

Each *incarnation* of a child goes through the methods of `Child` in their order: `spawn`, a `start_step` for each call
that loads or starts it, `poll` for as long as it works, and `kill`. Ray's errors end here: a start raises
`StartupError`, and a poll `LostError`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, TypeVar, cast

from ray.exceptions import ActorDiedError, RayError, RayTaskError

from foredraft.actors.loop import Span
from foredraft.actors.reports import Meeting, ModelChoice, Report, Site
from foredraft.cluster.engine.launcher import ActorHandle
from foredraft.decoding.errors import StartupError, first_line

POLL_SECONDS = 0.5  # The longest that a healthy actor holds a poll before it answers.

T = TypeVar("T")
Worker = TypeVar("Worker")  # The class of the object inside the actor.


class LostError(Exception):
    """A child that was working has died, or its loop has stopped moving. The message follows "the target"."""


class UnplacedError(StartupError):
    """Ray found no room for an actor in time, as when its node is gone."""


class Child(Generic[Worker]):
    def __init__(
        self,
        role: str,
        launch: Callable[[int], list[ActorHandle]],
        kill: Callable[[ActorHandle], None],
        stall_seconds: float,
    ) -> None:
        self.role = role  # "target" or "drafter".
        self.incarnation = 0  # Goes up with each kill, and so is also the number of restarts.
        self.up = False  # Whether this incarnation has started. The supervisor sets it, and `kill` clears it.
        self.report = Report()  # This incarnation's latest.
        self.sites: list[Site] = []  # By rank, of the latest incarnation that was placed.
        self.start_step_seconds: float | None = None  # No limit at first, when a model may have to be downloaded.
        self._launch_actors = launch
        self._kill_actor = kill
        self._stall_seconds = stall_seconds
        self._actors: list[ActorHandle] = []  # By rank. Empty between incarnations.
        self._follow_calls: list[asyncio.Future[Any]] = []  # Each ends only when its follower fails.

    @property
    def handle(self) -> ActorHandle:
        """The first rank's actor."""
        return self._actors[0]

    @property
    def remote(self) -> Worker:
        """The object inside that actor. A call returns at once, with a reference that stands in for its result."""
        return cast(Worker, _Proxy(self.handle))

    async def spawn(self, placement_seconds: float | None = None) -> list[Site]:
        """Launch a new incarnation, and return where each rank runs once all of them do."""
        self._actors = self._launch_actors(self.incarnation)
        sites = asyncio.gather(*(actor.site.remote() for actor in self._actors))
        try:
            async with asyncio.timeout(placement_seconds):
                self.sites = await self.start_step(cast(list[Site], sites))
        except TimeoutError:
            raise UnplacedError(f"the {self.role} found no place to run within {placement_seconds:.0f} s") from None
        return self.sites

    def start_followers(self, choice: ModelChoice, meeting: Meeting) -> None:
        """Have the other ranks load their shards, and then repeat the first rank's passes for as long as they live."""
        for rank, follower in enumerate(self._actors[1:], 1):
            self._follow_calls.append(asyncio.ensure_future(_Proxy(follower).follow(choice, meeting, rank)))

    async def start_step(self, call: T) -> T:
        """Wait for the result of a call on `remote` that is part of starting."""
        try:
            return await self._result(cast(Awaitable[T], call), self.start_step_seconds)
        except TimeoutError:
            raise StartupError(f"the {self.role} did not start within {self.start_step_seconds:.0f} s") from None
        except ActorDiedError as error:
            problem = first_line(error).rstrip(".")
            raise StartupError(f"the {self.role} failed to start, perhaps for lack of memory: {problem}") from None
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, StartupError):  # The actor has put it in words for the user already.
                raise StartupError(str(cause)) from None
            raise StartupError(f"the {self.role} failed to start: {first_line(cause)}") from None

    async def poll(self) -> Report:
        """Wait for the next report, or raise `LostError`.

        To answer is not enough: another thread than the loop's does that. The loop itself must have moved within
        `stall_seconds`, which also catches a stalled follower, since the first rank waits for it.
        """
        try:
            self.report = await self._result(_Proxy(self.handle).poll(POLL_SECONDS), POLL_SECONDS + self._stall_seconds)
        except TimeoutError:
            raise LostError("stopped answering") from None
        except RayError:
            raise LostError("lost one of its ranks" if len(self._actors) > 1 else "died") from None
        if self.report.stuck_seconds > self._stall_seconds:
            raise LostError("stalled")
        return self.report

    async def spans(self) -> list[Span]:
        """This incarnation's recent steps."""
        return await _Proxy(self.handle).spans() if self.up else []

    def kill(self) -> None:
        """End all ranks of this incarnation, if there is one."""
        for call in self._follow_calls:
            _abandon(call)
        for actor in self._actors:
            self._kill_actor(actor)
        if self._actors:
            self.incarnation += 1
        self.up = False
        self.report = Report()
        self._actors, self._follow_calls = [], []

    async def _result(self, call: Awaitable[T], seconds: float | None) -> T:
        """Wait for a call to the first rank, but raise a follower's error as soon as there is one.

        The first rank would wait for that follower for ever, or not miss it before the next request.
        """
        async with asyncio.timeout(seconds):
            if not self._follow_calls:
                return await call
            answer = asyncio.ensure_future(call)
            calls = [*self._follow_calls, answer]  # Followers first: where both fail, theirs is the cause.
            try:
                await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
                return next(each for each in calls if each.done()).result()
            finally:
                _abandon(answer)


class _Proxy:
    """Turns `proxy.load(x)` into a remote call of `load(x)` on the object inside an actor."""

    def __init__(self, actor: ActorHandle) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Any:
        return partial(self._actor.call.remote, method)


def _abandon(future: asyncio.Future[Any]) -> None:
    if not future.done():
        future.cancel()
    elif not future.cancelled():
        future.exception()  # Else asyncio logs that nobody looked at it.
