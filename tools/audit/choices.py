"""What is kept of the reference's logits at a position: its tokens by rank, in a few dozen cells."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

SINGLE_RANKS = 12
# The last rank of each cell. The usual values of top-k are among them.
LAST_RANKS = np.array(
    [
        *range(1, SINGLE_RANKS + 1),
        *(15, 17, 20, 25, 30, 35, 40, 45, 50, 64, 80, 100, 128, 160, 200, 256),
        *(400, 640, 1000, 1600, 2500, 4000, 7000, 12_000, 25_000, 2**31),
    ]
)
_FIRST_RANKS = np.concatenate([[1], LAST_RANKS[:-1] + 1])
TINY = 1e-300


@dataclass(frozen=True)
class Choices:
    """Some positions of a reply. A gap is a distance below the best logit, over the temperature if that is not 0."""

    odds: np.ndarray  # [position, cell]: the reference's distribution, given that the token is one of the eligible.
    gap: np.ndarray  # [position, cell]: the mean of its eligible tokens.
    least_gap: np.ndarray  # [position, cell]: of its best token.
    mass_before: np.ndarray  # [position, cell]: the probability of all tokens of better cells.
    cell: np.ndarray  # [position]: where the endpoint's token is.
    rank: np.ndarray  # [position]: its rank, from 1.

    @classmethod
    def of(cls, logits: np.ndarray, eligible: np.ndarray, token: int, temperature: float) -> "Choices":
        order = np.argsort(-logits)
        gaps = (float(logits[order[0]]) - logits[order].astype(np.float64)) / (temperature or 1)
        weights = np.exp(-np.minimum(gaps, 600))  # So that no eligible token is quite impossible.
        starts = _FIRST_RANKS[: np.searchsorted(_FIRST_RANKS, len(order), "right")] - 1
        kept = weights * eligible[order]
        every, odds, moment = (np.add.reduceat(values, starts) for values in (weights, kept, kept * gaps))
        rank = int(np.flatnonzero(order == token)[0]) + 1
        return cls(
            odds=(odds / odds.sum())[None],
            gap=np.where(odds > 0, moment / (odds + TINY), gaps[starts])[None],
            least_gap=gaps[starts][None],
            mass_before=((np.cumsum(every) - every) / every.sum())[None],
            cell=np.searchsorted(LAST_RANKS, [rank]),
            rank=np.array([rank]),
        )

    @classmethod
    def join(cls, parts: Sequence["Choices"]) -> "Choices":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.cell)

    @property
    def last_ranks(self) -> np.ndarray:
        return LAST_RANKS[: self.odds.shape[1]]

    def observed(self, values: np.ndarray) -> np.ndarray:
        """From a value for each cell, the one of the endpoint's token."""
        return values[np.arange(len(self)), self.cell]
