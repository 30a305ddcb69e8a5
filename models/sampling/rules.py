"""The acceptance rules: from the target's processed logits at a position and the proposal there, the token."""

import numpy as np

from foredraft.decoding.protocol import Guess
from foredraft.decoding.request import Exact, Margin, Rejection, Rule, TopK
from foredraft.models.sampling import noise
from foredraft.models.sampling.noise import Stream
from foredraft.models.sampling.sampler import ProcessedLogits
from foredraft.models.sampling.truncation import Candidates

_SPARE_TOKENS = 8  # On the residual's shortlist, in case rounding changes the order of the best.


def decide(rule: Rule, target: ProcessedLogits, proposal: Guess, pick: int) -> int:
    """The token to commit: the proposal if `rule` keeps it, and else its replacement.

    `pick` is what the target would take alone. No rule keeps a token that the request's own settings forbid.
    """
    match rule:
        case Exact():
            return pick
        case TopK(k):
            return proposal.token if proposal.token == pick or target.is_among_top(k, proposal.token) else pick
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
    drafted = dict(zip(*proposal.distribution, strict=True))
    total_weight = target.total_weight()

    def p_of(tokens: np.ndarray) -> np.ndarray:
        return np.exp(target.logits_of(tokens)) / total_weight

    coin = noise.uniform(target.key(Stream.COIN), 0)
    if coin * drafted.get(proposal.token, 0.0) < p_of(np.array([proposal.token]))[0]:
        return proposal.token

    # Where q is 0 the residual is p, so those tokens rank as their logits do. Only the best of them can win.
    key = target.key(Stream.RESIDUAL)
    best, _ = noise.top_tokens(target.candidates, key, len(drafted) + _SPARE_TOKENS)
    shortlist = np.array(sorted({*drafted, *best}), np.int32)
    p = p_of(shortlist)
    residual = np.maximum(p - [drafted.get(token, 0.0) for token in shortlist.tolist()], 0)
    if not residual.any():  # Only rounding can leave no residual; p itself is then as good.
        residual = p
    with np.errstate(divide="ignore"):
        tokens, _ = noise.top_tokens(Candidates(shortlist, np.log(residual)), key, 1)
    return tokens[0]
