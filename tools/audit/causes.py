"""How far an endpoint is from the reference, and which cheat explains it best. Neither has a part in the p-value."""

from dataclasses import dataclass

import numpy as np

from foredraft.tools.audit.cheats import Cheat
from foredraft.tools.audit.choices import LAST_RANKS, TINY, Choices

_UNEXPLAINED = 0.005  # The share of words that a cheat need not account for, such as those spelled otherwise.
_HANDICAP = 4.0  # Nats by which a cut tail must fit better than a smooth change, since it is the graver charge.

_NOISES = np.geomspace(0.03, 3, 29).tolist()
_LEAST_DRAFTER_NOISE = 0.35
_GREEDY = (
    *(Cheat("weights", noise) for noise in _NOISES),
    *(Cheat("relaxed", noise, rank) for noise in _NOISES if noise > _LEAST_DRAFTER_NOISE for rank in range(2, 9)),
)
_SAMPLED = (
    *(Cheat("temperature", step / 20) for step in (*range(1, 40), *range(40, 101, 10))),
    *(Cheat("top_k", int(k)) for k in LAST_RANKS[LAST_RANKS <= 1000]),
    *(Cheat("top_p", mass) for mass in (0.3, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.92, 0.95, 0.97, 0.98, 0.99)),
    *(Cheat("min_p", share) for share in (0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3)),
    *(Cheat("blur", step / 10) for step in range(3, 21)),
)


@dataclass(frozen=True)
class Effect:
    """How far the endpoint's words are from the reference's, at one temperature."""

    temperature: float
    replies: int
    words: int
    excess: float  # The mean gap of its words less the one expected, in nats a word.
    excess_error: float | None  # A standard error, from the spread between replies.
    off_top: float  # The share of words that are not the reference's best.
    expected_off_top: float
    worst_rank: int

    @classmethod
    def of(cls, temperature: float, replies: list[Choices]) -> "Effect":
        choices, lengths = Choices.join(replies), np.array([len(reply) for reply in replies])
        expected = np.vecdot(choices.odds, choices.gap) if temperature else 0
        excesses = np.add.reduceat(choices.observed(choices.gap) - expected, np.cumsum(lengths) - lengths)
        excess = float(excesses.sum() / len(choices))
        spread = np.std(excesses - excess * lengths, ddof=1) if len(replies) > 1 else None
        return cls(
            temperature=temperature,
            replies=len(replies),
            words=len(choices),
            excess=excess,
            excess_error=None if spread is None else float(spread * np.sqrt(len(replies)) / len(choices)),
            off_top=float((choices.rank > 1).mean()),
            expected_off_top=float(1 - choices.odds[:, 0].mean()) if temperature else 0.0,
            worst_rank=int(choices.rank.max()),
        )


def best_fit(choices: Choices, greedy: bool) -> Cheat:
    def fit(cheat: Cheat) -> float:
        odds = (1 - _UNEXPLAINED) * cheat.odds(choices) + _UNEXPLAINED * choices.odds
        handicap = _HANDICAP if cheat.cuts_the_tail else 0.0
        return float(np.log(choices.observed(odds) + TINY).sum()) - handicap

    return max(_GREEDY if greedy else _SAMPLED, key=fit)


def describe(cheat: Cheat) -> str:
    match cheat.kind:
        case "weights":
            return f"other or quantised weights ({cheat}), unless it samples at temperature 0"
        case "relaxed":
            return f"relaxed acceptance ({cheat})"
        case "temperature" if cheat.size > 1:
            return f"another temperature ({cheat}), or other weights"
        case "temperature":
            return f"another temperature ({cheat})"
        case "blur":
            return f"relaxed acceptance or other weights ({cheat})"
        case _:
            return f"a hidden {cheat}"
