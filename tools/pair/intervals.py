"""95% intervals. The tokens of a reply, and the replies to a prompt, go together, so the prompt is the unit."""

from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

import numpy as np
from scipy import stats

_QUANTILE = 0.975  # Of the upper end of a 95% interval.
_NORMAL = 1.96  # That quantile of the normal distribution.


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None  # None if there is one prompt only, or the prompts do not vary at all.
    high: float | None


class Ratio(NamedTuple):
    """A total over all prompts, divided by another."""

    value: float
    influences: np.ndarray  # What each prompt adds to its error, to first order.

    @classmethod
    def of(cls, numerators: np.ndarray, denominators: np.ndarray) -> "Ratio":
        value = float(numerators.sum() / denominators.sum())
        return cls(value, (numerators - value * denominators) / denominators.sum())

    def minus(self, other: "Ratio") -> "Ratio":
        """Prompt by prompt, so that what the two have in common cancels."""
        return Ratio(self.value - other.value, self.influences - other.influences)

    def variance(self) -> float:
        prompts = len(self.influences)
        return float((self.influences**2).sum()) * prompts / (prompts - 1)

    def estimate(self, least: float = -inf, most: float = inf) -> Estimate:
        """The value with Student's interval, cut to the range from `least` to `most`."""
        if (freedom := len(self.influences) - 1) < 1 or not self.influences.any():
            return Estimate(self.value, None, None)
        half_width = float(stats.t.ppf(_QUANTILE, freedom)) * sqrt(self.variance())
        return Estimate(self.value, max(self.value - half_width, least), min(self.value + half_width, most))


def share_of_replies(hits: np.ndarray, replies: np.ndarray) -> Estimate:
    """Wilson's interval, which stays wide when all replies agree. Repeats count only as far as they vary."""
    ratio, size = Ratio.of(hits, replies), float(len(replies))
    share = ratio.value
    if size > 1 and (variance := ratio.variance()):
        size = min(max(share * (1 - share) / variance, size), float(replies.sum()))
    prior = _NORMAL**2 / size
    middle = (share + prior / 2) / (1 + prior)
    half_width = sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    return Estimate(share, min(max(middle - half_width, 0), share), max(min(middle + half_width, 1), share))
