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
class Comparison:
    """How the auditing server stands to the one that wrote the receipt."""

    target: str  # The auditing server's.
    same_fingerprint: bool
    exact: bool  # Its logits are bit for bit those that the receipt claims.
    tolerance: float


def excuse(doubt: Doubt, tolerance: float) -> Excuse:
    """What explains a doubted token: its rule, rounding, or nothing."""
    if doubt.allowed:
        return Excuse.RULE
    # A token that lost a tie has an error of 0, and an exact check must not excuse even that.
    within_tolerance = tolerance > 0 and doubt.error <= tolerance
    return Excuse.ROUNDING if within_tolerance else Excuse.NONE


def model_objections(receipt: Receipt) -> Iterator[Objection]:
    """Object if the reply is from another model than the one that was asked for."""
    asked, served = receipt.query.model, receipt.issued.target
    last_part = PurePath(served[-1024:]).name  # The caller chose its length, and a path is split at every slash.
    if asked and asked not in (served, last_part, receipt.issued.served_model_name):
        yield Objection(
            Verdict.INCONSISTENT, f"the request is for {asked[:200]!r}, but the reply is from {served[:200]!r}"
        )


def token_objections(
    receipt: Receipt, departures: Sequence[Departure], checked: int, comparison: Comparison
) -> Iterator[Objection]:
    """Object to the first departure that has no excuse, or else to excuses that do not hold up together."""
    by_excuse = {kind: [each for each in departures if each.excuse is kind] for kind in Excuse}
    if violations := by_excuse[Excuse.NONE]:
        yield _violation(violations[0], receipt.issued.target, comparison)
        return
    relaxed = {position for position, origin in enumerate(receipt.origins[:checked]) if origin is Origin.RELAXED}
    falsely_relaxed = relaxed - {each.position for each in departures}
    if comparison.exact and falsely_relaxed:
        yield Objection(
            Verdict.INCONSISTENT, f"token {min(falsely_relaxed)} is marked as relaxed, but it is the target's own pick"
        )
    total = sum(each.error for each in by_excuse[Excuse.ROUNDING])
    budget = comparison.tolerance * (2 + checked / _TOKENS_PER_TOLERANCE)
    if total > budget:
        yield Objection(
            Verdict.INCONCLUSIVE,
            f"each token is within the tolerance, but their errors add up to {total:.3g}, and rounding explains "
            f"{budget:.3g}: the weights may be quantised, or near misses may have been accepted",
        )
    if receipt.query.speculation.rule == Rejection() and (drawn := by_excuse[Excuse.RULE]):
        yield Objection(
            Verdict.INCONCLUSIVE,
            f"under the rejection rule, {len(drawn)} tokens depend on the drafter's distribution, which no receipt "
            "holds: the settings allow them, but nothing shows that they were drawn fairly",
        )


def _violation(first: Departure, named: str, comparison: Comparison) -> Objection:
    """An unexcused token is an accusation only if this server has the model that the receipt names."""
    reason = f"token {first.position} is {first.token_text!r}, where the target picks {first.pick_text!r}"
    same_name = PurePath(named).name == PurePath(comparison.target).name
    if comparison.same_fingerprint or same_name:
        return Objection(Verdict.INCONSISTENT, reason)
    return Objection(
        Verdict.INCONCLUSIVE, f"{reason}; but the receipt names {named[:200]!r}, and this is {comparison.target!r}"
    )
