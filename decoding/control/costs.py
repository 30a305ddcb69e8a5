"""How long a pass takes, by the number of rows in it."""

from bisect import bisect_left
from collections.abc import Mapping

# One pass counts as at least and at most this many times the expected time, so a hiccup cannot rewrite the table.
MIN_RATIO, MAX_RATIO = 0.7, 1.4
# The shares of an error that go into the offset of all sizes, and into the size that was run.
OFFSET_LEARNING_RATE, SIZE_LEARNING_RATE = 0.15, 0.1


class CostTable:
    """A piecewise linear function from rows to seconds. It starts from timings taken at load, and follows real passes.

    A longer context or a busy memory bus adds about the same time to passes of every size. So most of an error goes
    into one offset, which also reaches the sizes that are not being run, and the rest into the size that was.
    """

    def __init__(self, timings: Mapping[int, float]) -> None:
        self._rows = sorted(timings)  # At least two.
        self._seconds = [timings[rows] for rows in self._rows]  # Never falls as the rows rise.
        self._offset = 0.0
        self._make_monotonic(trusted=len(self._rows) - 1)  # Noise only adds time, so the lower timing is the truer.

    def __call__(self, rows: float) -> float:
        """The expected seconds of a pass with this many rows."""
        upper, fraction = self._locate(rows)
        seconds = self._seconds[upper - 1] * (1 - fraction) + self._seconds[upper] * fraction
        return max(seconds + self._offset, seconds / 4)  # A negative offset must not make a pass free.

    def observe(self, rows: int, seconds: float) -> None:
        """Move the table a little towards a pass that was really run."""
        expected = self(rows)
        error = min(max(seconds / expected, MIN_RATIO), MAX_RATIO) - 1
        upper, fraction = self._locate(rows)
        nearest = upper - 1 if fraction < 0.5 else upper
        # The cap keeps the error of one large pass from swamping the small sizes.
        self._offset += OFFSET_LEARNING_RATE * error * min(expected, self(1) * 4)
        self._seconds[nearest] *= 1 + SIZE_LEARNING_RATE * error
        self._make_monotonic(trusted=nearest)

    def rows_within(self, seconds: float, least: int, most: int) -> int:
        """The most rows, from `least` to `most`, of a pass that takes less than `seconds`; `least` if none does."""
        sizes_that_fit = bisect_left(range(least, most + 1), seconds, key=self)
        return least + max(sizes_that_fit - 1, 0)

    def _locate(self, rows: float) -> tuple[int, float]:
        """The piece to read `rows` from: the index of its upper end, and how far along it, above 1 beyond the table."""
        upper = bisect_left(self._rows, rows, 1, len(self._rows) - 1)
        return upper, (rows - self._rows[upper - 1]) / (self._rows[upper] - self._rows[upper - 1])

    def _make_monotonic(self, trusted: int) -> None:
        """Raise the larger sizes to the entry at index `trusted`, and lower the smaller ones to it, where need be."""
        for i in range(trusted + 1, len(self._seconds)):
            self._seconds[i] = max(self._seconds[i], self._seconds[i - 1])
        for i in reversed(range(trusted)):
            self._seconds[i] = min(self._seconds[i], self._seconds[i + 1])
