"""What an endpoint might do instead, each as a distribution over the cells of every position."""

from dataclasses import dataclass
from math import log
from typing import Literal

import numpy as np

from foredraft.tools.audit.choices import SINGLE_RANKS, TINY, Choices

Kind = Literal["weights", "relaxed", "temperature", "top_k", "top_p", "min_p", "blur"]


@dataclass(frozen=True)
class Cheat:
    """One way to depart from the reference.

    At temperature 0:

    - `weights`: the best token by logits with noise of scale `size`, which is to sample at that temperature;
    - `relaxed`: such a token from a drafter, kept if its rank is at most `rank`, and else the reference's best.

    Above it:

    - `temperature`: `size` times the one asked for;
    - `top_k`, `top_p`, `min_p`: that filter, set to `size`;
    - `blur`: logits with noise of deviation `size`. To first order that takes from each token in proportion to its
      probability, and so does keeping a drafter's token that is only the runner-up.
    """

    kind: Kind
    size: float
    rank: int = 0

    @property
    def greedy(self) -> bool:
        return self.kind in ("weights", "relaxed")

    @property
    def cuts_the_tail(self) -> bool:
        """Whether it cuts at the reference's own ranks, which no other prompt can bring about."""
        return self.kind in ("relaxed", "top_k", "top_p", "min_p")

    def odds(self, choices: Choices) -> np.ndarray:
        match self.kind:
            case "weights" | "temperature":
                return _tilt(choices, choices.gap * (1 - 1 / self.size))
            case "relaxed":
                odds = Cheat("weights", self.size).odds(choices)
                odds[:, 0] += odds[:, self.rank :].sum(1)
                odds[:, self.rank :] = 0
                return odds
            case "top_k":
                return _cut(choices, choices.last_ranks <= self.size)
            case "top_p":
                return _cut(choices, choices.mass_before < self.size)
            case "min_p":
                return _cut(choices, choices.least_gap <= -log(self.size))
            case "blur":
                return _tilt(choices, -(self.size**2) * choices.odds * (choices.last_ranks <= SINGLE_RANKS))

    def __str__(self) -> str:
        return {
            "weights": f"noise of {self.size:.2g} nats in the logits",
            "relaxed": f"drafts kept within the top {self.rank}",
            "temperature": f"{self.size:.3g} times the temperature",
            "top_k": f"top-k {self.size:g}",
            "top_p": f"top-p {self.size:.3g}",
            "min_p": f"min-p {self.size:.2g}",
            "blur": f"noise of {self.size:.2g} nats in the logits",
        }[self.kind]


def _tilt(choices: Choices, log_factors: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        logs = np.log(choices.odds) + log_factors
    weights = np.exp(logs - logs.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def _cut(choices: Choices, kept: np.ndarray) -> np.ndarray:
    """The odds within the `kept` cells. Where no eligible token is left, they stay the reference's."""
    weights = choices.odds * kept
    total = weights.sum(1, keepdims=True)
    return np.where(total > 0, weights / (total + TINY), choices.odds)
