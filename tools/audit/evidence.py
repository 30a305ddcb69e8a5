"""The test. Each word is a bet on a cheat, at odds that an honest endpoint cannot beat.

A bet pays the likelihood ratio of the cheat to the reference, scaled so that it is expected to pay at most 1 under any
honest distribution. The product of a cheat's bets is then a non-negative supermartingale, as is the mean over cheats.
By Ville's inequality that mean ever reaches 1/p with probability at most p, whatever the number of words or cheats.

Honest means within these allowances of the reference:

- at temperature 0, noise in the logits of scale up to `rounding`;
- above it, each probability off by a factor up to exp(rounding / (3 × temperature)), even if all lean one way.
  Rounding has no favourite direction, so it leans far less than it scatters;
- a share `STRAY` of the words may be anything at all, as when another spelling has the same count of tokens.

The same bets, turned round, rule a cheat out: they cannot win if the endpoint does cheat in that way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import expm1, log

import numpy as np

from foredraft.tools.audit.cheats import Cheat
from foredraft.tools.audit.choices import TINY, Choices
from foredraft.tools.audit.reference import Reading

STRAY = 0.002
MISS_RATE = 0.05  # How often a stated cheat may pass as consistent.
_LEAST_PAY = 0.1

_GREEDY_SCALES = (2, 3, 5, 10)  # Times `rounding`. These pay more for a worse token, so they cover `relaxed` too.
_SAMPLED_BETS = (
    *(Cheat("temperature", ratio) for ratio in (0.5, 0.75, 0.88, 1.12, 1.3)),
    *(Cheat("top_k", k) for k in (5, 20, 40, 64, 256)),
    *(Cheat("top_p", mass) for mass in (0.8, 0.9, 0.95, 0.98)),
    *(Cheat("min_p", share) for share in (0.01, 0.05)),
    *(Cheat("blur", deviation) for deviation in (0.7, 1.2)),
)
# All that apply must be ruled out before an endpoint is called consistent.
STATED = (
    *(Cheat("weights", 0.2), Cheat("relaxed", 0.7, rank=2)),
    *(Cheat("temperature", 0.8), Cheat("temperature", 1.25)),
    *(Cheat("top_k", 50), Cheat("top_p", 0.95), Cheat("min_p", 0.05), Cheat("blur", 1.2)),
)


@dataclass(frozen=True)
class Evidence:
    """Logarithms of what each reply paid. Replies are in the order of asking."""

    greedy: np.ndarray  # [reply]
    accusing: np.ndarray  # [reply, bet]: the greedy bets, then the sampled ones.
    clearing: np.ndarray  # [reply, stated cheat]

    @classmethod
    def of(cls, readings: Sequence[Reading], rounding: float) -> "Evidence":
        bets = (*(Cheat("weights", scale * rounding) for scale in _GREEDY_SCALES), *_SAMPLED_BETS)
        temperatures = np.array([reading.sample.temperature for reading in readings])
        accusing, clearing = np.zeros((len(readings), len(bets))), np.zeros((len(readings), len(STATED)))
        for temperature in np.unique(temperatures):
            scored = {
                row: r.choices for row, r in enumerate(readings) if r.choices and temperatures[row] == temperature
            }
            if not scored:
                continue
            rows, choices, greedy = list(scored), Choices.join(list(scored.values())), temperature == 0
            replies = _Replies(choices, [len(part) for part in scored.values()], [readings[row].sure for row in rows])
            honest = Cheat("weights", rounding).odds(choices) if greedy else choices.odds
            lean = 0 if greedy else min(rounding / (3 * temperature), 10)
            for column, cheat in enumerate(bets):
                if cheat.greedy == greedy:
                    accusing[rows, column] = replies.winnings(_pay(cheat.odds(choices), honest, lean))
            for column, cheat in enumerate(STATED):
                if cheat.greedy == greedy:
                    clearing[rows, column] = replies.winnings(_pay(honest, cheat.odds(choices), 0))
        return cls(temperatures == 0, accusing, clearing)

    def __getitem__(self, replies: np.ndarray) -> "Evidence":
        return Evidence(self.greedy[replies], self.accusing[replies], self.clearing[replies])

    def log_p_value(self) -> float:
        return min(0.0, -float(self.log_wealth().max()))

    def log_wealth(self) -> np.ndarray:
        """The sum of the bets after each reply.

        The stake is split evenly between greedy and sampled replies, and then between their bets.
        """
        arms = np.split(np.cumsum(self.accusing, axis=0), [len(_GREEDY_SCALES)], axis=1)
        present = (self.greedy.any(), not self.greedy.all())
        means = [_log_mean(arm) for arm, there in zip(arms, present, strict=True) if there]
        return _log_mean(np.stack(means, axis=1))

    def ruled_out(self) -> dict[Cheat, bool]:
        """Which stated cheats are ruled out. Consistency needs all, so their number calls for no correction."""
        best = np.cumsum(self.clearing, axis=0).max(0)
        return {
            cheat: bool(winnings >= -log(MISS_RATE))
            for cheat, winnings in zip(STATED, best, strict=True)
            if (self.greedy == cheat.greedy).any()
        }


class _Replies:
    def __init__(self, choices: Choices, lengths: Sequence[int], sure: Sequence[bool]) -> None:
        self._choices, self._lengths, self._sure = choices, lengths, sure
        self._starts = np.cumsum(lengths) - lengths

    def winnings(self, pay: np.ndarray) -> np.ndarray:
        """[reply]: the logarithm of what each has paid.

        Betting on a reply ends with the first word that the endpoint spelled otherwise than we do. Where the spelling
        is not sure, that may be any word, with any token. The reply then pays the least that it could have, which is
        never more than the true tokens did. So it can lose a bet, but not win one.
        """
        paid = np.log(self._choices.observed(pay))
        least = np.log(pay.min(1, where=self._choices.odds > 0, initial=np.inf))
        before = np.cumsum(paid) - paid
        before -= np.repeat(before[self._starts], self._lengths)
        worst = np.minimum(np.minimum.reduceat(before + least, self._starts), 0)
        return np.where(self._sure, np.add.reduceat(paid, self._starts), worst)


def _pay(backed: np.ndarray, fair: np.ndarray, lean: float) -> np.ndarray:
    """[position, cell]. Huber's clipped likelihood ratio, over the most that it can be expected to pay under `fair`."""
    least = np.maximum(1 / _clip(fair, backed), _LEAST_PAY)
    pay = np.clip((backed + TINY) / (fair + TINY), least, _clip(backed, fair))
    mean = (fair * pay).sum(1, keepdims=True)
    leaning = mean + expm1(lean) * (fair * np.abs(pay - mean)).sum(1, keepdims=True)
    most = pay.max(1, keepdims=True)
    return pay / ((1 - STRAY) * np.minimum(leaning, most) + STRAY * most)


def _clip(backed: np.ndarray, fair: np.ndarray) -> np.ndarray:
    """The ratio above which stray words would cost more than the cheat wins. Any value would keep the bet fair."""
    clip = np.ones((len(fair), 1))
    for _ in range(3):  # Newton's steps towards sum(max(0, backed − clip × fair)) = STRAY × clip.
        above = backed > clip * fair
        clip = np.maximum(1, np.vecdot(backed, above) / (np.vecdot(fair, above) + STRAY))[:, None]
    return clip


def _log_mean(logs: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(logs, axis=1) - log(logs.shape[1])
