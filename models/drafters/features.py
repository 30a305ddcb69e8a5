"""The target's side of a drafter that reads features: one for each position, in pages beside its keys and values.

So whatever has keys and values has features too, be it from a prefill chunk, the prefix cache or a runner-up, and a
drafter that starts late or anew can be sent all of them without a pass.
"""

from collections.abc import Sequence

import numpy as np

from foredraft.decoding.batch import ONE_STATE, PAGE_SIZE, Segment, StateSizes
from foredraft.models.runner import Batch, Result, Runner, Wrapper

_STORED = np.dtype(np.float16)
_PEAK_EXPONENT = 15  # A row's largest value is brought just below two to this power, the highest that float16 has.


def with_exponents(rows: np.ndarray) -> np.ndarray:
    """float16 [rows, width + 1]: each row over a power of two that fits it into that type, and then the exponent."""
    exponents = np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1] - _PEAK_EXPONENT
    return np.concatenate([np.ldexp(rows, -exponents), exponents], axis=1, dtype=_STORED)


def without_exponents(rows: np.ndarray) -> np.ndarray:
    """The float32 rows that `with_exponents` was given, to 11 bits."""
    return np.ldexp(rows[:, :-1].astype(np.float32), rows[:, -1:].astype(np.int32))


class FeatureStore(Wrapper):
    """The runner of a tapped program, which keeps each row's feature in the host's memory."""

    def __init__(self, inner: Runner, width: int, any_range: bool = False) -> None:
        """Features of `any_range` are kept and read `with_exponents`."""
        super().__init__(inner)
        self._width, self._any_range = width + 1 if any_range else width, any_range
        self.feature_page_bytes = PAGE_SIZE * self._width * _STORED.itemsize

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        super().reserve(pages, states, sliding_pages)
        self._pages = np.zeros((pages, PAGE_SIZE, self._width), _STORED)

    def run(self, batch: Batch) -> Result:
        result = super().run(batch)
        assert result.features is not None
        self._keep(batch.segments, with_exponents(result.features) if self._any_range else result.features)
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
