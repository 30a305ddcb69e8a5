"""An audit's pass: judging tokens that the target is told, rather than asked for.

Other kernels or another dtype move the logits a little, and a token's margin does not say whether that explains it:
at the cutoff of a top-p, the least change makes a margin infinite. So each doubt also has an `error`: how far logits
would have to move against each other, before temperature, for the token to pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import exp, inf, log

import numpy as np

from foredraft.decoding.output import Doubt, Token
from foredraft.decoding.protocol import Guess
from foredraft.decoding.request import Exact, Margin, Rejection, Rule, Sampling, TopK
from foredraft.decoding.target.job import Job, Verdict
from foredraft.models.runner import Output
from foredraft.models.sampling.rules import decide
from foredraft.models.sampling.sampler import DeadEndError, ProcessedLogits, logprobs
from foredraft.models.sampling.truncation import truncate

_SPARE_RIVALS = 8  # How many are looked at beyond those that the rule tolerates. The rest could only add to an error.
_BISECTIONS = 24
_SEARCH_REACH = 64  # A distance is looked for up to the token's depth below the highest logit, and this much more.
_LARGEST_EXPONENT = 700  # `exp` overflows near 710.


def replay(job: Job, rows: Sequence[Output]) -> Verdict:
    """Return the claim's next tokens, each with its doubt if the target has one. `rows` are their raw logits.

    A claim that asks for logprobs is a text to be scored, and gets those in place of doubts.
    """
    sequence, request, claim = job.sequence, job.sequence.request, job.sequence.request.claim
    assert claim is not None
    start = len(sequence.tokens) - len(request.prompt)
    tokens = []
    for position, raw in enumerate(rows, start):
        assert isinstance(raw, np.ndarray)
        if not np.isfinite(raw.max()):
            return "the logits are not finite"
        token = claim.tokens[position]
        if request.logprobs is not None:
            tokens.append(Token(token, logprobs=logprobs(raw, token, request.logprobs)))
            continue
        rule = claim.rule if position in claim.excused else Exact()
        try:
            untruncated = sequence.sampler.process(raw, sequence.tokens, claim.tokens[start:position])
        except DeadEndError:  # An earlier token broke the grammar.
            tokens.append(Token(token, doubt=Doubt(None, inf, inf, allowed=False)))
        else:
            tokens.append(Token(token, doubt=examine(untruncated, claim.sampling, rule, token)))
    return tokens


def examine(untruncated: ProcessedLogits, sampling: Sampling, rule: Rule, token: int) -> Doubt | None:
    """The target's doubt about a claimed token, or None if it is the pick.

    `untruncated` is the position's logits before the top-k, top-p and min-p of `sampling`.
    """
    truncated = _truncated(untruncated, sampling)
    pick = truncated.pick()
    if pick == token:
        return None
    if rule == Rejection() and truncated.greedy:  # With no randomness, that rule keeps only the pick.
        rule = Exact()
    if rule == Rejection():  # Given the right proposal, it can end on any token that the settings allow.
        allowed = truncated.allows(token)
    else:
        allowed = decide(rule, truncated, Guess(token, 1.0), pick) == token
    error = 0.0 if allowed else _error(untruncated, truncated, sampling, rule, token)
    if not truncated.greedy:
        error *= sampling.temperature  # Back to the scale of raw logits.
    return Doubt(pick, truncated.score(pick) - truncated.score(token), error, allowed)


def _truncated(untruncated: ProcessedLogits, sampling: Sampling) -> ProcessedLogits:
    if untruncated.greedy:
        return untruncated
    return replace(untruncated, candidates=truncate(untruncated.candidates, sampling))


def _error(
    untruncated: ProcessedLogits, truncated: ProcessedLogits, sampling: Sampling, rule: Rule, token: int
) -> float:
    """How far processed logits would have to move for `rule` to allow the token.

    The token must get inside the cutoff, and each rival that is too far ahead must fall back or drop outside it.
    """
    if not untruncated.allows(token):
        return inf  # The grammar or min_tokens forbids it, whatever the logits.
    cutoff = _Cutoff(untruncated, sampling)
    to_get_in = 0.0 if truncated.allows(token) else cutoff.distance(token, inward=True)
    if rule == Rejection():
        return to_get_in

    tolerated_rivals = rule.k - 1 if isinstance(rule, TopK) else 0
    tolerated_score = untruncated.score(token) + (rule.delta if isinstance(rule, Margin) else 0)
    rivals, scores = truncated.top_tokens(min(tolerated_rivals + _SPARE_RIVALS, truncated.vocab_size))
    to_remove = [
        min(score - tolerated_score, cutoff.distance(rival, inward=False))
        for rival, score in zip(rivals, scores, strict=True)
        if score > tolerated_score
    ]
    # The rivals that are hardest to remove are the ones that may stay.
    return max([to_get_in, *sorted(to_remove, reverse=True)[tolerated_rivals:]])


class _Cutoff:
    """Where truncation ends. It is found only roughly, for tolerances; `truncate` alone says which tokens stay."""

    def __init__(self, untruncated: ProcessedLogits, sampling: Sampling) -> None:
        self._logits = untruncated.logits
        self._sampling = sampling
        self._exists = not untruncated.greedy and sampling != sampling.untruncated()

    def distance(self, token: int, inward: bool) -> float:
        """How far the token must rise against those above it to get in, or sink to drop out."""
        if not self._exists:
            return inf
        logit = float(self._logits[token])
        too_little, enough = 0.0, _SEARCH_REACH - logit
        for _ in range(_BISECTIONS):
            middle = (too_little + enough) / 2
            crossed = self._keeps(logit, middle) if inward else not self._keeps(logit, -middle)
            if crossed:
                enough = middle
            else:
                too_little = middle
        return enough

    @cached_property
    def _ranking(self) -> tuple[np.ndarray, np.ndarray]:
        """How far each token is below the highest, in order, and the running sum of their weights."""
        depths = np.sort(-self._logits)
        return depths, np.cumsum(np.exp(-depths))

    def _keeps(self, logit: float, lift: float) -> bool:
        """Whether truncation would keep the token that has `logit`, were it moved up by `lift`."""
        depths, running_weights = self._ranking
        sampling = self._sampling
        ranked_above = int(np.searchsorted(depths, -(logit + lift)))
        has_sunk = lift < 0  # Then its own old entry is among those ranked above it, and is no rival.
        rivals_above = ranked_above - 1 if has_sunk else ranked_above
        if rivals_above == 0:
            return True
        if sampling.top_k and rivals_above >= sampling.top_k:
            return False
        if sampling.min_p and logit + lift < log(sampling.min_p):
            return False
        if sampling.top_p == 1:
            return True

        # Top-p keeps it while the rivals above hold less than that share of what top-k leaves.
        survivors = min(sampling.top_k, len(depths)) if sampling.top_k else len(depths)
        weight_above = running_weights[ranked_above - 1] - (exp(logit) if has_sunk else 0)
        weight_of_rest = running_weights[survivors - 1] - weight_above
        moved_weight_above = weight_above * exp(min(-lift, _LARGEST_EXPONENT))
        return moved_weight_above * (1 - sampling.top_p) < weight_of_rest * sampling.top_p
