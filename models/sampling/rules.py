"""The acceptance rules: from the target's field at a position and the proposal there, the token."""

from math import inf

import numpy as np

from foredraft.decoding.protocol import Guess
from foredraft.decoding.request import Exact, Margin, Rejection, Rule, TopK
from foredraft.models.sampling import noise
from foredraft.models.sampling.noise import Stream
from foredraft.models.sampling.sampler import Field


def decide(rule: Rule, field: Field, proposal: Guess, pick: int) -> int:
    """`pick` is what the target would take alone."""
    if field.logits[proposal.token] == -inf and rule != Rejection():
        return pick  # The request's own filters forbid it.
    match rule:
        case Exact():
            return pick
        case TopK(k):
            return proposal.token if proposal.token in field.leaders(min(k, len(field.logits)))[0] else pick
        case Margin(delta):
            # At zero not even a tie is kept, because ties go to the lowest id.
            return proposal.token if delta and field.score(pick) - field.score(proposal.token) <= delta else pick
        case Rejection():
            return pick if field.greedy else _rejection(field, proposal)


def _rejection(field: Field, proposal: Guess) -> int:
    assert proposal.distribution is not None
    p = field.probabilities()
    q = np.zeros_like(p)
    q[list(proposal.distribution.tokens)] = proposal.distribution.probabilities
    if noise.uniform(field.key(Stream.COIN), 0) * q[proposal.token] < p[proposal.token]:
        return proposal.token
    residual = np.maximum(p - q, 0)
    with np.errstate(divide="ignore"):  # Only rounding can leave no residual; p itself is then as good.
        return noise.leaders(np.log(residual if residual.any() else p), field.key(Stream.RESIDUAL), 1)[0][0]
