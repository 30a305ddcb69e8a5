"""A small language model as the drafter, with the target's tokenizer or another."""

import logging
from collections.abc import Callable
from typing import Any

from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.drafter.translating import TranslatingPlanner
from foredraft.decoding.errors import StartupError
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.drafters.source import DraftSource, Setting, reserve_cache
from foredraft.models.drafters.translated import propose_translated
from foredraft.models.loading import load_drafter
from foredraft.models.runner import Runner
from foredraft.models.sampling.propose import propose
from foredraft.models.timing import time_passes
from foredraft.text.tokenizer import Tokenizer
from foredraft.text.translation import Translation, have_same_tokens

logger = logging.getLogger(__name__)


def open_drafter(name: str, target: str, device: str, threads: int) -> DraftSource:
    runner = load_drafter(name, device, threads)
    try:
        theirs = Tokenizer.load(target)
    except StartupError as error:  # Its folder may be on another node only.
        logger.warning("the drafter takes its tokenizer to be the target's, since %s", error)
        return SmallModel(runner, device)
    own = Tokenizer.load(name)
    if have_same_tokens(theirs, own):
        return SmallModel(runner, device)
    return TranslatedModel(runner, device, Translation(theirs, own))


class SmallModel:
    """A model with the target's tokenizer."""

    def __init__(self, runner: Runner, device: str) -> None:
        self._runner, self._device = runner, device
        self.page_bytes = runner.page_bytes

    def start(self, setting: Setting) -> Planner:
        self._vocab_size = setting.vocab_size
        costs = DrafterCosts.of(CostTable(time_passes(self._runner)))
        return self._planner(reserve_cache(self._runner, self._device, setting), costs, setting)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        return propose(self._runner, step, self._vocab_size, background, meanwhile)

    def _planner(self, pool: PagePool, costs: DrafterCosts, setting: Setting) -> Planner:
        return Planner(pool, costs, self._runner.shape.context_length, setting.make_sampler, setting.incarnation)


class TranslatedModel(SmallModel):
    """A model with another tokenizer."""

    def __init__(self, runner: Runner, device: str, translation: Translation) -> None:
        super().__init__(runner, device)
        self._translation = translation

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        return propose_translated(self._runner, self._translation, step, self._vocab_size, background, meanwhile)

    def _planner(self, pool: PagePool, costs: DrafterCosts, setting: Setting) -> Planner:
        translation, context_length = self._translation, self._runner.shape.context_length
        return TranslatingPlanner(pool, costs, translation, context_length, setting.make_sampler, setting.incarnation)
