"""One actor of the replica, through all of its incarnations."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from foredraft.actors.reports import Report
from foredraft.decoding.errors import StartupError
from foredraft.text.hub import first_line

POLL_SECONDS = 0.5


class LostError(Exception):
    """The actor has died, or its loop has stopped moving."""


class Child:
    def __init__(self, role: str, actor_class: Any, gpus: float, stall_seconds: float) -> None:
        self.role = role
        self.incarnation = 0  # Also the number of restarts.
        self.handle: Any = None
        self.up = False
        self.report = Report()
        self.set_up_seconds: float | None = None  # No limit at first, when a model may have to be downloaded.
        # An actor on the CPU was given its threads by this node's cores.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._actor_class = actor_class.options(num_cpus=0, num_gpus=gpus, scheduling_strategy=None if gpus else here)
        self._stall_seconds = stall_seconds

    async def spawn(self, *load_arguments: Any) -> None:
        self.handle = self._actor_class.remote(self.incarnation)
        await self.set_up("load", *load_arguments)

    async def set_up(self, method: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(self.set_up_seconds):
                return await self.tell(method, *arguments)
        except TimeoutError:
            raise StartupError(f"the {self.role} did not start within {self.set_up_seconds:.0f} s") from None
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            own = isinstance(cause, StartupError)
            raise StartupError(str(cause) if own else f"the {self.role} failed to start: {first_line(cause)}") from None

    def tell(self, method: str, *arguments: Any) -> Any:
        return self.handle.call.remote(method, *arguments)

    async def poll(self) -> Report:
        """Health is the progress of the loop. A process that merely answers is not healthy."""
        try:
            async with asyncio.timeout(POLL_SECONDS + self._stall_seconds):
                self.report = await self.tell("poll", POLL_SECONDS)
        except TimeoutError:
            raise LostError("stopped answering") from None
        except RayError:
            raise LostError("died") from None
        if self.report.stuck_seconds > self._stall_seconds:
            raise LostError("stalled")
        return self.report

    def kill(self) -> None:
        if self.handle is not None:
            ray.kill(self.handle)
            self.incarnation += 1
        self.handle, self.up, self.report = None, False, Report()
