"""The chance, over all seeds, that a rule keeps the proposal at one position. p is the target's, q the drafter's."""

from math import exp

import numpy as np

from foredraft.decoding.protocol import Distribution
from foredraft.decoding.request import Exact, Margin, Rejection, Rule, TopK
from foredraft.models.sampling import noise
from foredraft.models.sampling.truncation import Candidates

TOP_K_DRAWS = 8  # For each position, so thousands for a figure.


def overlap(p: np.ndarray, q: np.ndarray) -> float:
    """No rule that leaves p as it is keeps more of the proposals drawn from q (arXiv 2211.17192)."""
    return float(np.minimum(p, q).sum())


def chance_kept(
    rule: Rule, p: np.ndarray, q: np.ndarray, odds: Distribution | None, random: np.random.Generator
) -> float:
    match rule:
        case Exact() | TopK(1):
            return _same_winner(p, q, 0)
        case Margin(delta):
            return _same_winner(p, q, delta)
        case Rejection():
            assert odds is not None
            return overlap(p[list(odds.tokens)], np.array(odds.probabilities))
        case TopK(k):
            return _among_leaders(p, q, min(k, len(p)), random)


def _same_winner(p: np.ndarray, q: np.ndarray, head_start: float) -> float:
    """Under shared Gumbel noise, token j wins under q, and under p too if it gets a head start δ, with the chance

        1 / Σᵢ max(e^-δ pᵢ/pⱼ, qᵢ/qⱼ)

    because the noise makes both races one race of exponential clocks. Once the tokens are sorted by q/p, the first
    term is the larger up to some i, and the second from there on, so two running sums give every j's chance.
    """
    support = (p > 0) | (q > 0)
    p, q, handicap = p[support], q[support], exp(-head_start)
    with np.errstate(divide="ignore", over="ignore"):
        ratios = q / p
        order = np.argsort(ratios)
        p, q, ratios = p[order], q[order], ratios[order]
        p_before = np.concatenate([[0], np.cumsum(p)])
        q_from = np.concatenate([np.cumsum(q[::-1])[::-1], [0]])
        both = (ratios > 0) & (ratios < np.inf)
        turns = np.searchsorted(ratios, handicap * ratios[both])
        return float((1 / (handicap * p_before[turns] / p[both] + q_from[turns] / q[both])).sum())


def _among_leaders(p: np.ndarray, q: np.ndarray, k: int, random: np.random.Generator) -> float:
    """This one has no closed form, and is estimated from other noise than the reply's."""
    with np.errstate(divide="ignore"):
        target, drafter = Candidates.of_row(np.log(p)), Candidates.of_row(np.log(q))
    keys = random.integers(2**63, size=TOP_K_DRAWS).tolist()
    kept = sum(noise.top_tokens(drafter, key, 1)[0][0] in noise.top_tokens(target, key, k)[0] for key in keys)
    return kept / len(keys)
