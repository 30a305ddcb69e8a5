"""What the target's doubts about a receipt's tokens come to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from foredraft.cluster.api.receipts import Departure, Excuse, Objection, Receipt, Verdict
from foredraft.decoding.output import Doubt, Origin
from foredraft.decoding.request import Rejection

# benchmarks/audit_tolerance.py measures what these rest on, and docs/receipts.md has its results.
DEFAULT_TOLERANCE = 0.5
# Rounding seldom comes near the tolerance. All errors together may have it twice, and once more for so many tokens.
_TOKENS_PER_TOLERANCE = 100


@dataclass(frozen=True)
class Reference:
    """How the auditing server stands to the one that wrote the receipt."""

    target: str
    same_fingerprint: bool
    exact: bool  # Its logits are bit for bit those that the receipt claims.
    tolerance: float


def excuse(doubt: Doubt, tolerance: float) -> Excuse:
    if doubt.allowed:
        return Excuse.RULE
    return Excuse.ROUNDING if tolerance and doubt.error <= tolerance else Excuse.NONE  # A lost tie has no error.


def model_objections(receipt: Receipt) -> Iterator[Objection]:
    asked, served = receipt.query.model, receipt.issued.target
    if asked and asked not in (served, PurePath(served).name):
        yield Verdict.INCONSISTENT, f"the request is for {asked[:200]!r}, but the reply is from {served[:200]!r}"


def token_objections(
    receipt: Receipt, departures: Sequence[Departure], checked: int, reference: Reference
) -> Iterator[Objection]:
    by_excuse = {kind: [each for each in departures if each.excuse is kind] for kind in Excuse}
    if violations := by_excuse[Excuse.NONE]:
        yield _violation(violations[0], receipt.issued.target, reference)
        return
    relaxed = {position for position, origin in enumerate(receipt.origins[:checked]) if origin is Origin.RELAXED}
    if reference.exact and (picks := relaxed - {each.position for each in departures}):
        yield Verdict.INCONSISTENT, f"token {min(picks)} is marked as relaxed, but it is the target's own pick"
    total = sum(each.error for each in by_excuse[Excuse.ROUNDING])
    if total > (budget := reference.tolerance * (2 + checked / _TOKENS_PER_TOLERANCE)):
        yield (
            Verdict.INCONCLUSIVE,
            f"each token is within the tolerance, but their errors add up to {total:.3g}, and rounding explains "
            f"{budget:.3g}: the weights may be quantised, or near misses may have been accepted",
        )
    if receipt.query.speculation.rule == Rejection() and (drawn := by_excuse[Excuse.RULE]):
        yield (
            Verdict.INCONCLUSIVE,
            f"under the rejection rule, {len(drawn)} tokens depend on the drafter's distribution, which no receipt "
            "holds: the settings allow them, but nothing shows that they were drawn fairly",
        )


def _violation(first: Departure, named: str, reference: Reference) -> Objection:
    reason = f"token {first.position} is {first.token_text!r}, where the target picks {first.pick_text!r}"
    if reference.same_fingerprint or PurePath(named).name == PurePath(reference.target).name:
        return Verdict.INCONSISTENT, reason
    return Verdict.INCONCLUSIVE, f"{reason}; but the receipt names {named[:200]!r}, and this is {reference.target!r}"
