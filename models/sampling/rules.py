"""The acceptance rules: from the target's processed logits at a position and the proposal there, the token."""

import numpy as np

from foredraft.decoding.protocol import Guess
from foredraft.decoding.request import Exact, Margin, Rejection, Rule, TopK
from foredraft.models.sampling import noise
from foredraft.models.sampling.noise import Stream
from foredraft.models.sampling.sampler import ProcessedLogits


def decide(rule: Rule, target: ProcessedLogits, proposal: Guess, pick: int) -> int:
    """The token to commit: the proposal if `rule` keeps it, and else its replacement.

    `pick` is what the target would take alone. No rule keeps a token that the request's own settings forbid.
    """
    match rule:
        case Exact():
            return pick
        case TopK(k):
            best, _ = target.top_tokens(min(k, len(target.logits)))
            return proposal.token if proposal.token in best else pick
        case Margin(delta):
            # At zero not even a tie is kept, because ties go to the lowest id.
            if delta == 0 or not target.allows(proposal.token):
                return pick
            return proposal.token if target.score(pick) - target.score(proposal.token) <= delta else pick
        case Rejection():
            return pick if target.greedy else _rejection(target, proposal)


def _rejection(target: ProcessedLogits, proposal: Guess) -> int:
    """Keep the proposal with probability p/q, and else sample max(p - q, 0): p is the target's, q the drafter's."""
    assert proposal.distribution is not None
    p = target.probabilities()
    q = np.zeros_like(p)
    q[list(proposal.distribution.tokens)] = proposal.distribution.probabilities
    coin = noise.uniform(target.key(Stream.COIN), 0)
    if coin * q[proposal.token] < p[proposal.token]:
        return proposal.token
    residual = np.maximum(p - q, 0)
    if not residual.any():  # Only rounding can leave no residual; p itself is then as good.
        residual = p
    with np.errstate(divide="ignore"):
        tokens, _ = noise.top_tokens(np.log(residual), target.key(Stream.RESIDUAL), 1)
    return tokens[0]
