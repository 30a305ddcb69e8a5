"""A head of either kind, as the drafter's loop sees it."""

from collections.abc import Callable
from functools import partial
from timeit import repeat
from typing import Any

import numpy as np

from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.drafter.head_planner import HeadPlanner
from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.drafters.heads.model import HeadModel
from foredraft.models.drafters.heads.propose import propose_with_head
from foredraft.models.drafters.source import Setting, reserve_cache

_TIMED_WINDOWS, _TIMED_FEATURES = 8, 64


class Head:
    def __init__(self, model: HeadModel, device: str) -> None:
        self._model, self._device = model, device
        self.page_bytes = model.runner.page_bytes

    def start(self, setting: Setting) -> Planner:
        runner, self._vocab_size = self._model.runner, setting.vocab_size
        costs = time_head(self._model)
        pool = reserve_cache(runner, self._device, setting)
        return HeadPlanner(pool, costs, runner.shape.context_length, setting.make_sampler, setting.incarnation)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        return propose_with_head(self._model, step, self._vocab_size, background, meanwhile)


def time_head(model: HeadModel) -> DrafterCosts:
    """What a guess and reading a feature cost. Empties the KV cache."""
    length = min(_TIMED_FEATURES, model.runner.shape.context_length)
    model.runner.reserve(max(_TIMED_WINDOWS, pages_for(length)))
    features = np.random.default_rng(0).normal(size=(_TIMED_FEATURES, model.width))  # Equal rows share their experts.

    def seconds(segments: list[Segment]) -> float:
        rows = features[: sum(len(segment.tokens) for segment in segments)].astype(np.float32)
        return min(repeat(partial(model.run, segments, rows), repeat=3, number=1))

    guesses = [Segment([0], 0, [page], outputs=1) for page in range(_TIMED_WINDOWS)]
    one, text = seconds(guesses[:1]), Segment([0] * length, 0, range(pages_for(length)), outputs=1)
    per_window = max(seconds(guesses) - one, 0) / (_TIMED_WINDOWS - 1)
    return DrafterCosts(max(one - per_window, 0), per_window, max(seconds([text]) - one, 0) / length)
