"""A head of either kind, as the drafter's loop sees it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.drafter.head_planner import HeadPlanner
from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.drafters.costs import TIMED_TOKENS, time_steps
from foredraft.models.drafters.heads.model import HeadModel
from foredraft.models.drafters.heads.propose import propose_with_head
from foredraft.models.drafters.source import Setting, reserve_cache

_TIMED_GUESSES = 8


class Head:
    def __init__(self, model: HeadModel, device: str) -> None:
        self._model, self._device = model, device
        self.page_bytes = model.runner.page_bytes

    def start(self, setting: Setting) -> Planner:
        runner, self._vocab_size = self._model.runner, setting.vocab_size
        costs = self._time_steps()
        pool = reserve_cache(runner, self._device, setting)
        return HeadPlanner(pool, costs, runner.shape.context_length, setting.make_sampler, setting.incarnation)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        return propose_with_head(self._model, step, self._vocab_size, background, meanwhile)

    def _time_steps(self) -> DrafterCosts:
        """What a guess and reading a feature cost. Empties the KV cache."""
        model = self._model
        tokens = min(TIMED_TOKENS, model.runner.shape.context_length)
        model.runner.reserve(max(_TIMED_GUESSES, pages_for(tokens)))
        # Equal rows would share their experts.
        features = np.random.default_rng(0).normal(size=(TIMED_TOKENS, model.width)).astype(np.float32)
        guesses = [Segment([0], 0, [page], outputs=1) for page in range(_TIMED_GUESSES)]
        text = Segment([0] * tokens, 0, range(pages_for(tokens)), outputs=1)

        def draft(count: int) -> None:
            model.run(guesses[:count], features[:count])

        return time_steps(draft, _TIMED_GUESSES, lambda: model.run([text], features[:tokens]), tokens)
