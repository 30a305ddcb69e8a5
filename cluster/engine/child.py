"""One model of the replica, through all of its incarnations: an actor, and its followers if it is divided."""

import asyncio
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar, cast

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from foredraft.actors.loop import Span
from foredraft.actors.remote import FollowerActor
from foredraft.actors.reports import Meeting, ModelChoice, Report, Site
from foredraft.decoding.errors import StartupError, first_line

POLL_SECONDS = 0.5

T = TypeVar("T")
Worker = TypeVar("Worker")


class LostError(Exception):
    """An actor has died, or the loop has stopped moving."""


class UnplacedError(StartupError):
    """Ray found no room for an actor in time, as when its node is gone."""


class _Calls:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __getattr__(self, method: str) -> Any:
        return partial(self._handle.call.remote, method)


class Child(Generic[Worker]):
    def __init__(self, role: str, actor_class: Any, stall_seconds: float) -> None:
        self.role = role
        self.incarnation = 0  # Also the number of restarts.
        self.handle: Any = None
        self.up = False
        self.report = Report()
        self.sites: list[Site] = []  # By rank, of the latest incarnation that was placed.
        self.set_up_seconds: float | None = None  # No limit at first, when a model may have to be downloaded.
        self._actor_class = actor_class
        self._stall_seconds = stall_seconds
        self._followers: list[Any] = []
        self._following: list[asyncio.Future[Any]] = []  # Each ends only when its follower fails.

    @property
    def remote(self) -> Worker:
        """The object inside the actor. A call returns at once, with a reference that stands in for its result."""
        return cast(Worker, _Calls(self.handle))

    async def spawn(self, seats: Sequence[dict[str, Any]], seconds: float | None = None) -> list[Site]:
        """One actor for each of `seats`, which are Ray's options for it. They have `seconds` to appear."""
        self.handle = self._actor_class.options(**seats[0]).remote(self.incarnation)
        self._followers = [FollowerActor.options(**seat).remote() for seat in seats[1:]]  # type: ignore[attr-defined]
        surveys = asyncio.gather(*(actor.site.remote() for actor in [self.handle, *self._followers]))
        try:
            async with asyncio.timeout(seconds):
                self.sites = await self.set_up(cast(list[Site], surveys))
        except TimeoutError:
            raise UnplacedError(f"the {self.role} found no place to run within {seconds:.0f} s") from None
        return self.sites

    def start_followers(self, choice: ModelChoice, meeting: Meeting) -> None:
        for rank, follower in enumerate(self._followers, 1):
            self._following.append(asyncio.ensure_future(_Calls(follower).follow(choice, meeting, rank)))

    async def set_up(self, call: T) -> T:
        """The result of a call on `remote` that is part of starting."""
        try:
            async with asyncio.timeout(self.set_up_seconds):
                return await self._unless_a_follower_fails(cast(Awaitable[T], call))
        except TimeoutError:
            raise StartupError(f"the {self.role} did not start within {self.set_up_seconds:.0f} s") from None
        except ActorDiedError as error:
            problem = first_line(error).rstrip(".")
            raise StartupError(f"the {self.role} failed to start, perhaps for lack of memory: {problem}") from None
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            own = isinstance(cause, StartupError)
            raise StartupError(str(cause) if own else f"the {self.role} failed to start: {first_line(cause)}") from None

    async def spans(self) -> list[Span]:
        return await _Calls(self.handle).spans() if self.up else []

    async def poll(self) -> Report:
        """Health is the progress of the loop, which a stalled follower halts too. To merely answer is not enough."""
        try:
            async with asyncio.timeout(POLL_SECONDS + self._stall_seconds):
                self.report = await self._unless_a_follower_fails(_Calls(self.handle).poll(POLL_SECONDS))
        except TimeoutError:
            raise LostError("stopped answering") from None
        except RayError:
            raise LostError("lost one of its ranks" if self._followers else "died") from None
        if self.report.stuck_seconds > self._stall_seconds:
            raise LostError("stalled")
        return self.report

    def kill(self) -> None:
        for following in self._following:
            _abandon(following)
        if self.handle is not None:
            for actor in [self.handle, *self._followers]:
                ray.kill(actor)
            self.incarnation += 1
        self.handle, self.up, self.report = None, False, Report()
        self._followers, self._following = [], []

    async def _unless_a_follower_fails(self, answer: Awaitable[Any]) -> Any:
        """The first rank would wait for that follower for ever, or not miss it before the next request."""
        if not self._following:
            return await answer
        racers = [*self._following, asyncio.ensure_future(answer)]
        try:
            await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            return next(racer for racer in racers if racer.done()).result()
        finally:
            _abandon(racers[-1])


def _abandon(future: asyncio.Future[Any]) -> None:
    if not future.cancel() and not future.cancelled():
        future.exception()  # Else asyncio logs that nobody looked at it.
