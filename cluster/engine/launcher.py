"""Where a replica's actors come from. Supervision asks nothing else of Ray, so a test can supply fake actors."""

from typing import Any, Protocol

import ray

from foredraft.actors.remote import DrafterActor, FollowerActor, TargetActor
from foredraft.cluster.config import Config
from foredraft.cluster.placement.reservation import ReservedHardware

ActorHandle = Any  # Ray's handle to one of the classes in actors/remote.py.


class Launcher(Protocol):
    async def reserve(self) -> None:
        """Claim hardware for every actor, or raise `StartupError`. The claim outlasts their restarts."""

    def release(self) -> None:
        """Give the hardware back."""

    def launch_target(self, incarnation: int) -> list[ActorHandle]:
        """Create an actor for each rank. It returns at once, and their calls wait until they have a place to run."""

    def launch_drafter(self, incarnation: int) -> list[ActorHandle]:
        """The same for the drafter, which has one rank."""

    def kill(self, actor: ActorHandle) -> None:
        """End an actor, whether it runs, hangs, waits for a place or is dead already."""


class RayLauncher:
    """Launches actors in the replica's placement group."""

    def __init__(self, config: Config) -> None:
        self._hardware = ReservedHardware(config)

    async def reserve(self) -> None:
        await self._hardware.acquire()

    def release(self) -> None:
        self._hardware.release()

    def launch_target(self, incarnation: int) -> list[ActorHandle]:
        first, *others = self._hardware.target_options
        return [_launch(TargetActor, first, incarnation), *(_launch(FollowerActor, options) for options in others)]

    def launch_drafter(self, incarnation: int) -> list[ActorHandle]:
        return [_launch(DrafterActor, self._hardware.drafter_options, incarnation)]

    def kill(self, actor: ActorHandle) -> None:
        ray.kill(actor)


def _launch(actor_class: Any, options: dict[str, Any], *arguments: object) -> ActorHandle:
    return actor_class.options(**options).remote(*arguments)
