"""How long a pass takes, by the number of rows in it."""

from bisect import bisect_left
from collections.abc import Mapping


class CostTable:
    """Starts from timings taken at load, and follows the passes that are really run.

    A longer context or a busy memory bus adds about the same time to passes of every size. So most of an error goes
    into one common term, which also reaches the sizes that are not being run, and the rest into the size that was.
    """

    def __init__(self, timings: Mapping[int, float]) -> None:
        self._rows = sorted(timings)  # At least two.
        self._seconds = [timings[rows] for rows in self._rows]
        self._common = 0.0
        self._keep_rising(len(self._rows) - 1)  # Noise only ever adds time, so a size costs no more than a larger one.

    def __call__(self, rows: float) -> float:
        upper, share = self._locate(rows)
        own = self._seconds[upper - 1] * (1 - share) + self._seconds[upper] * share
        return max(own + self._common, own / 4)

    def observe(self, rows: int, seconds: float) -> None:
        expected = self(rows)
        error = min(max(seconds / expected, 0.7), 1.4) - 1  # One hiccup must not rewrite the table.
        upper, share = self._locate(rows)
        nearest = upper - (share < 0.5)
        self._common += 0.15 * error * min(expected, self(1) * 4)
        self._seconds[nearest] *= 1 + 0.1 * error
        self._keep_rising(nearest)

    def rows_within(self, seconds: float, least: int, most: int) -> int:
        return max(least, least - 1 + bisect_left(range(least, most + 1), seconds, key=self))

    def _locate(self, rows: float) -> tuple[int, float]:
        """The line to read `rows` from: the index of its upper end, and how far along it, above 1 beyond the table."""
        upper = min(max(bisect_left(self._rows, rows), 1), len(self._rows) - 1)
        return upper, (rows - self._rows[upper - 1]) / (self._rows[upper] - self._rows[upper - 1])

    def _keep_rising(self, trusted: int) -> None:
        for i in range(trusted + 1, len(self._seconds)):
            self._seconds[i] = max(self._seconds[i], self._seconds[i - 1])
        for i in reversed(range(trusted)):
            self._seconds[i] = min(self._seconds[i], self._seconds[i + 1])
