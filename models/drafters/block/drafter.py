"""A block drafter, as the drafter's loop and the target see it."""

from collections.abc import Callable
from typing import Any

from foredraft.decoding.drafter.block_planner import BlockPlanner
from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.models.backends.choice import drafter_backends
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.drafters.block.loading import load_block_model, time_blocks
from foredraft.models.drafters.block.model import BlockModel
from foredraft.models.drafters.block.propose import propose_blocks
from foredraft.models.drafters.source import DraftSource, Setting, reserve_cache
from foredraft.models.program.taps import Taps


def open_drafter(name: str, target: str, device: str, threads: int) -> DraftSource:
    return Blocks(load_block_model(name, target, drafter_backends(device, threads)), device)


def taps(name: str, target: str) -> Taps:
    return BlockCheckpoint(name, target).taps()


class Blocks:
    def __init__(self, model: BlockModel, device: str) -> None:
        self._model, self._device = model, device
        self.page_bytes = model.runner.page_bytes

    def start(self, setting: Setting) -> Planner:
        costs, config = time_blocks(self._model), self._model.config
        pool, context_length = reserve_cache(self._model.runner, self._device, setting), config.shape.context_length
        return BlockPlanner(pool, costs, config.block, context_length, setting.make_sampler, setting.incarnation)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        meanwhile()
        return propose_blocks(self._model, step)
