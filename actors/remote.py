"""The two loops as Ray actors. Whoever holds a handle does not have to import the models behind it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from foredraft.actors.reports import Site
from foredraft.actors.site import naming_the_node, survey

# Threads for a waiting poll and the replica's calls, side by side.
OPTIONS: dict[str, Any] = {"max_concurrency": 4, "enable_task_events": False}


@contextmanager
def _lasting() -> Iterator[None]:
    """Keep what is imported within from the garbage collector, which would walk torch's objects again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class Host:
    """Passes Ray's calls on to a worker, whose class is imported only in the actor's process."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker

    def call(self, method: str, *arguments: Any) -> Any:
        with naming_the_node():
            return getattr(self._worker, method)(*arguments)

    def site(self) -> Site:
        return survey()


@ray.remote(**OPTIONS)
class TargetActor(Host):
    def __init__(self, incarnation: int) -> None:
        with _lasting():
            from foredraft.actors.target import Target

        super().__init__(Target(incarnation))


@ray.remote(**OPTIONS)
class FollowerActor(Host):
    def __init__(self) -> None:
        with _lasting():
            from foredraft.actors.follower import Follower

        super().__init__(Follower())


@ray.remote(**OPTIONS)
class DrafterActor(Host):
    def __init__(self, incarnation: int) -> None:
        with _lasting():
            from foredraft.actors.drafter import Drafter

        super().__init__(Drafter(incarnation))
