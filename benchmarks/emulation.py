"""The real actors and the real replica, over replays in place of their models."""

from typing import Any, NamedTuple

import numpy as np
import ray

from foredraft.actors import remote
from foredraft.cluster.config import Config
from foredraft.cluster.engine import launcher
from foredraft.decoding.control.overlap import OverlapPolicy
from foredraft.decoding.request import Mode

# How many times longer than for one row a pass takes, by its rows: the H100's times in docs/gpu.md.
ROWS = (1, 5, 16, 64, 256, 512)
GROWTH_OF_8B = (1, 1.014, 1.027, 1.143, 1.875, 3.75)
GROWTH_OF_1B = (1, 1, 1.046, 1.291, 2.351, 4.7)
NO_GROWTH = (1,) * len(ROWS)

Trace = list[tuple[int, list[float]]]  # By position: the rank of the target's token, and the drafter's top scores.


class Pace(NamedTuple):
    """How long a pass takes, from the host's call to its answer."""

    seconds: float
    growth: tuple[float, ...] = NO_GROWTH

    def __call__(self, rows: int) -> float:
        return self.seconds * float(np.interp(rows, ROWS, self.growth))


class Emulation(NamedTuple):
    traces: list[Trace]
    target_pace: Pace
    drafter_pace: Pace
    d3d: bool = False  # Whether the drafter fills blocks, rather than guess one token a step.


def replayed_drafter(emulation: Emulation) -> Any:
    """The `DraftSource` of the emulation. Only the drafter's process should import what this needs."""
    from emulated_blocks import BLOCK, BlockReplayRunner
    from replay import ReplayRunner

    from foredraft.models.drafters.d3d.drafter import D3d
    from foredraft.models.drafters.small_model import SmallModel

    if emulation.d3d:
        return D3d(BlockReplayRunner(emulation.traces, emulation.drafter_pace), BLOCK, "cpu")
    return SmallModel(ReplayRunner(emulation.traces, emulation.drafter_pace), "cpu")


def use_replays(emulation: Emulation) -> None:
    """Make this process's supervisors start actors whose models are replays."""

    class TargetActor(remote.Host):
        def __init__(self, incarnation: int) -> None:
            from replay import ReplayRunner

            from foredraft.actors import target
            from foredraft.models import loading

            runner = ReplayRunner(None, emulation.target_pace)
            target.load_target = lambda **_: loading.Target(runner, "replay", True, "replay", None)
            # As served, a serial window has no runners-up. Here it gets the free rows that the default gets.
            may_trim = OverlapPolicy.may_trim
            OverlapPolicy.may_trim = lambda self, sequence: sequence.mode == Mode.SERIAL or may_trim(self, sequence)
            super().__init__(target.Target(incarnation))

    class DrafterActor(remote.Host):
        def __init__(self, incarnation: int) -> None:
            from foredraft.actors import drafter

            drafter.open_drafter = lambda *_: replayed_drafter(emulation)
            super().__init__(drafter.Drafter(incarnation))

    launcher.TargetActor, launcher.DrafterActor = map(ray.remote(**remote.OPTIONS), (TargetActor, DrafterActor))


def serve_replays(emulation: Emulation, config: Config) -> None:
    """Deploy the embedded server's application, on the Ray of this process."""
    from foredraft.cluster import app, replica

    class Replica(replica.Replica):
        async def __init__(self, *arguments: Any) -> None:
            use_replays(emulation)
            await super().__init__(*arguments)

    app.Replica = Replica
    app.start_serve(config.host, config.grpc_port, config.http_port)
    app.deploy(app.application(config, embedded=True))
