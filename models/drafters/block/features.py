"""The target's side of a block drafter: a feature for each position, kept in pages beside its keys and values.

So whatever has keys and values has features too, be it from a prefill chunk, the prefix cache or a runner-up, and a
drafter that starts late or anew can be sent all of them without a pass.
"""

from collections.abc import Sequence

import numpy as np

from foredraft.decoding.batch import ONE_STATE, PAGE_SIZE, Segment, StateSizes
from foredraft.models.runner import Batch, Result, Runner, Wrapper

_STORED = np.dtype(np.float16)


class FeatureStore(Wrapper):
    """Around the runner of a tapped program. The features are kept in the host's memory."""

    def __init__(self, inner: Runner, width: int) -> None:
        super().__init__(inner)
        self._width = width
        self.feature_page_bytes = PAGE_SIZE * width * _STORED.itemsize

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        super().reserve(pages, states, sliding_pages)
        self._pages = np.zeros((pages, PAGE_SIZE, self._width), _STORED)

    def run(self, batch: Batch) -> Result:
        result = super().run(batch)
        assert result.features is not None
        self._keep(batch.segments, result.features)
        return result

    def _keep(self, segments: Sequence[Segment], rows: np.ndarray) -> None:
        for segment in segments:
            if segment.fork is not None:
                self._pages[segment.pages[segment.start // PAGE_SIZE]] = self._pages[segment.fork]
            count = len(segment.tokens)
            self._pages[_places(segment.pages, range(segment.start, segment.start + count))] = rows[:count]
            rows = rows[count:]

    def read(self, pages: Sequence[int], positions: range) -> np.ndarray:
        return self._pages[_places(pages, positions)]


def _places(pages: Sequence[int], positions: range) -> tuple[list[int], list[int]]:
    return [pages[at // PAGE_SIZE] for at in positions], [at % PAGE_SIZE for at in positions]
