"""The target's side of a block drafter: a feature for each position, kept in pages beside its keys and values.

So whatever has keys and values has features too, be it from a prefill chunk, the prefix cache or a runner-up, and a
drafter that starts late or anew can be sent all of them without a pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.runner import Wrapper


class FeatureStore(Wrapper):
    """Around a runner whose `features` are those of its last pass. They are kept in the host's memory."""

    def __init__(self, inner: Any, width: int, epsilon: float) -> None:
        super().__init__(inner)
        self._width, self._epsilon = width, epsilon

    def reserve(self, pages: int) -> None:
        super().reserve(pages)
        self._pages = np.zeros((pages, PAGE_SIZE, self._width), np.float16)

    @contextmanager
    def around(self, segments: Sequence[Segment]) -> Iterator[None]:
        yield
        # The drafter's first step is this norm. Taken here, it keeps every value within float16's range.
        rows = self.inner.features
        rows = rows / np.sqrt(np.square(rows).mean(1, keepdims=True) + self._epsilon)
        for segment in segments:
            if segment.fork is not None:
                self._pages[segment.pages[segment.start // PAGE_SIZE]] = self._pages[segment.fork]
            count = len(segment.tokens)
            self._pages[_places(segment.pages, range(segment.start, segment.start + count))] = rows[:count]
            rows = rows[count:]

    def read(self, pages: Sequence[int], positions: range) -> np.ndarray:
        return self._pages[_places(pages, positions)]


def tap(runner: Any, drafter: str, target: str) -> FeatureStore:
    checkpoint = BlockCheckpoint(drafter, target)
    runner.tap(checkpoint.config.taps, checkpoint.projection())
    return FeatureStore(runner, checkpoint.config.layer.hidden_size, checkpoint.config.layer.rms_norm_eps)


def _places(pages: Sequence[int], positions: range) -> tuple[list[int], list[int]]:
    return [pages[at // PAGE_SIZE] for at in positions], [at % PAGE_SIZE for at in positions]
