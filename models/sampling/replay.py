"""Judging tokens that the target is told, rather than asked for.

Other kernels or another dtype move the logits a little, and a token's margin does not say whether that explains it:
on the edge of a top-p, the least change makes a margin infinite. So each doubt also has an `error`: how far logits
would have to move against each other, before temperature, for the token to pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from math import exp, inf, log

import numpy as np

from foredraft.decoding.output import Doubt, Token
from foredraft.decoding.protocol import Guess
from foredraft.decoding.request import Exact, Margin, Rejection, Request, Rule, Sampling, TopK
from foredraft.decoding.target.job import Job, Verdict
from foredraft.models.runner import Output
from foredraft.models.sampling.rules import decide
from foredraft.models.sampling.sampler import DeadEndError, Field, Sampler

_SPARE_RIVALS = 8  # Leaving out the rest can only make an error look smaller.
_BISECTIONS = 24


def replay(job: Job, rows: Sequence[Output]) -> Verdict:
    """`rows` are the raw logits for the claim's next tokens."""
    sequence, request, claim = job.sequence, job.sequence.request, job.sequence.request.claim
    assert claim is not None
    start, tokens = len(sequence.tokens) - len(request.prompt), []
    for position, raw in enumerate(rows, start):
        assert isinstance(raw, np.ndarray)
        if not np.isfinite(raw.max()):
            return "the logits are not finite"
        token, rule = claim.tokens[position], claim.rule if position in claim.excused else Exact()
        try:
            whole = sequence.sampler.field(raw, sequence.tokens, claim.tokens[start:position])
        except DeadEndError:  # An earlier token broke the grammar.
            tokens.append(Token(token, doubt=Doubt(None, inf, inf, allowed=False)))
        else:
            tokens.append(Token(token, doubt=examine(whole, claim.sampling, rule, token)))
    return tokens


def examine(whole: Field, sampling: Sampling, rule: Rule, token: int) -> Doubt | None:
    """None if the token is the pick. `whole` is the field before the top-k, top-p and min-p of `sampling`."""
    field = whole if whole.greedy else _truncated(whole, sampling)
    if (pick := field.pick()) == token:
        return None
    if rule == Rejection() and not field.greedy:  # Given the right proposal, it can end on any token in the field.
        allowed = bool(field.logits[token] > -inf)
    else:
        rule = Exact() if rule == Rejection() else rule
        allowed = decide(rule, field, Guess(token, 1.0), pick) == token
    error = 0.0 if allowed else _error(whole, field, sampling, rule, token) * (sampling.temperature or 1)
    return Doubt(pick, field.score(pick) - field.score(token), error, allowed)


def _truncated(whole: Field, sampling: Sampling) -> Field:
    cut = _truncator(sampling.top_k, sampling.top_p, sampling.min_p).field(whole.logits, (0,), ())
    return replace(whole, logits=cut.logits)


@lru_cache(64)
def _truncator(top_k: int, top_p: float, min_p: float) -> Sampler:
    """At temperature 1 and with nothing else set, the sampler changes no bit of the logits that it keeps."""
    return Sampler(Request("", (0,), 1, Sampling(top_k=top_k, top_p=top_p, min_p=min_p)))


def _error(whole: Field, field: Field, sampling: Sampling, rule: Rule, token: int) -> float:
    """The token must get into the field, and each rival that is too far ahead must fall back or drop out of it."""
    if whole.logits[token] == -inf:
        return inf  # The grammar or min_tokens forbids it, whatever the logits.
    edge = _Edge(whole, sampling)
    entry = 0.0 if field.logits[token] > -inf else edge.distance(token, inward=True)
    if rule == Rejection():
        return entry
    may_lead = rule.k - 1 if isinstance(rule, TopK) else 0
    bar = whole.score(token) + (rule.delta if isinstance(rule, Margin) else 0)
    leaders = zip(*field.leaders(min(may_lead + _SPARE_RIVALS, len(field.logits))), strict=True)
    needs = [min(score - bar, edge.distance(rival, inward=False)) for rival, score in leaders if score > bar]
    return max([entry, *sorted(needs, reverse=True)[may_lead:]])


class _Edge:
    """Where truncation ends. It is found only roughly, for tolerances; the sampler alone says what is in a field."""

    def __init__(self, whole: Field, sampling: Sampling) -> None:
        self._logits = whole.logits
        self._sampling = sampling
        self._exists = not whole.greedy and bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)

    def distance(self, token: int, inward: bool) -> float:
        """How far the token must rise against those above it to get in, or sink to drop out."""
        if not self._exists:
            return inf
        logit = float(self._logits[token])
        near, far = 0.0, 64 - logit
        for _ in range(_BISECTIONS):
            middle = (near + far) / 2
            crossed = self._keeps(logit, middle) if inward else not self._keeps(logit, -middle)
            near, far = (near, middle) if crossed else (middle, far)
        return far

    @cached_property
    def _ranking(self) -> tuple[np.ndarray, np.ndarray]:
        """How far each token is below the highest, in order, and the running sum of their weights."""
        depths = np.sort(-self._logits)
        return depths, np.cumsum(np.exp(-depths))

    def _keeps(self, logit: float, lift: float) -> bool:
        (depths, sums), sampling = self._ranking, self._sampling
        passed = int(np.searchsorted(depths, -(logit + lift)))  # By those above it, and by itself if it has sunk.
        if not (above := passed - (lift < 0)):
            return True
        if above >= (sampling.top_k or inf) or (sampling.min_p and logit + lift < log(sampling.min_p)):
            return False
        ahead = sums[passed - 1] - (exp(logit) if lift < 0 else 0)
        behind = sums[min(sampling.top_k or len(sums), len(sums)) - 1] - ahead
        return sampling.top_p == 1 or ahead * exp(min(-lift, 700)) * (1 - sampling.top_p) < behind * sampling.top_p
