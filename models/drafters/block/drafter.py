"""A block drafter, as the drafter's loop and the target see it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.drafter.block_planner import BlockPlanner
from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.backends.choice import drafter_backends
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.drafters.block.loading import load_block_model
from foredraft.models.drafters.block.model import BlockModel
from foredraft.models.drafters.block.propose import propose_blocks
from foredraft.models.drafters.checkpoints import loading_drafter
from foredraft.models.drafters.costs import TIMED_TOKENS, time_steps
from foredraft.models.drafters.source import DraftSource, Setting, reserve_cache
from foredraft.models.program.taps import Taps

_TIMED_BLOCKS = 4


def open_drafter(name: str, target: str, device: str, threads: int) -> DraftSource:
    return Blocks(load_block_model(name, target, drafter_backends(device, threads)), device)


def taps(name: str, target: str) -> Taps:
    with loading_drafter(name):
        return BlockCheckpoint(name, target).taps()


class Blocks:
    def __init__(self, model: BlockModel, device: str) -> None:
        self._model, self._device = model, device
        self.page_bytes = model.runner.page_bytes

    def start(self, setting: Setting) -> Planner:
        costs, config = self._time_steps(), self._model.config
        pool, context_length = reserve_cache(self._model.runner, self._device, setting), config.shape.context_length
        return BlockPlanner(pool, costs, config.block, context_length, setting.make_sampler, setting.incarnation)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        meanwhile()
        return propose_blocks(self._model, step)

    def _time_steps(self) -> DrafterCosts:
        """What drafting a block and reading a feature cost. Empties the KV cache."""
        model, config = self._model, self._model.config
        tokens = min(TIMED_TOKENS, config.shape.context_length)
        pages = range(pages_for(max(config.block.rows, tokens)))
        model.reserve(len(pages))
        block = Segment([config.block.mask] * config.block.rows, 0, pages, config.block.slots)

        def step(blocks: int, features: int = 1) -> None:
            rows = np.ones((features, config.layer.hidden_size), np.float16)
            model.remember([Segment([0] * features, 0, pages, 0)], rows)
            model.draft([block] * blocks)  # Which also waits for a GPU.

        return time_steps(step, _TIMED_BLOCKS, lambda: step(1, features=tokens), tokens)
