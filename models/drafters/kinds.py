"""The kinds of drafter, behind the one interface that the drafter's loop knows. Each draws on hints as well."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.drafter.block_planner import BlockPlanner
from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DrafterCosts
from foredraft.decoding.request import Request
from foredraft.models.backends.choice import drafter_backends
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.drafters.block.loading import load_block_model, time_blocks
from foredraft.models.drafters.block.model import BlockModel
from foredraft.models.drafters.block.propose import propose_blocks
from foredraft.models.loading import load_drafter
from foredraft.models.memory import drafter_cache, empty_cache
from foredraft.models.program.taps import Taps
from foredraft.models.runner import Runner
from foredraft.models.sampling.propose import propose
from foredraft.models.timing import time_passes
from foredraft.text.hub import is_block_drafter


class Setting(NamedTuple):
    """What a drafter learns once the target is up."""

    vocab_size: int
    pages_of_target: int
    make_sampler: Callable[[Request], Any]
    incarnation: int


class HintsOnly:
    page_bytes = 0

    def start(self, setting: Setting) -> Planner:
        return Planner(PagePool(0), None, sys.maxsize, setting.make_sampler, setting.incarnation)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        raise AssertionError("a planner with no model plans no step")


class SmallModel:
    def __init__(self, runner: Runner, device: str) -> None:
        self._runner, self._device = runner, device
        self.page_bytes = runner.page_bytes

    def start(self, setting: Setting) -> Planner:
        runner, self._vocab_size = self._runner, setting.vocab_size
        costs = DrafterCosts.of(CostTable(time_passes(runner)))
        pool = _reserve(runner, self._device, setting)
        return Planner(pool, costs, runner.shape.context_length, setting.make_sampler, setting.incarnation)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        return propose(self._runner, step, self._vocab_size, background, meanwhile)


class Blocks:
    def __init__(self, model: BlockModel, device: str) -> None:
        self._model, self._device = model, device
        self.page_bytes = model.runner.page_bytes

    def start(self, setting: Setting) -> Planner:
        costs, config = time_blocks(self._model), self._model.config
        pool, context_length = _reserve(self._model.runner, self._device, setting), config.shape.context_length
        return BlockPlanner(pool, costs, config.block, context_length, setting.make_sampler, setting.incarnation)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        meanwhile()
        return propose_blocks(self._model, step)


def open_drafter(name: str | None, target: str, device: str, threads: int) -> HintsOnly | SmallModel | Blocks:
    if name is None:
        return HintsOnly()
    if is_block_drafter(name):
        return Blocks(load_block_model(name, target, drafter_backends(device, threads)), device)
    return SmallModel(load_drafter(name, device, threads), device)


def taps_of(drafter: str | None, target: str) -> Taps | None:
    """What the target must compute for this drafter besides its logits, if anything."""
    return BlockCheckpoint(drafter, target).taps() if drafter and is_block_drafter(drafter) else None


def _reserve(runner: Runner, device: str, setting: Setting) -> PagePool:
    return empty_cache(runner, drafter_cache(runner, device, setting.pages_of_target))
