"""What the target's doubts about a receipt's tokens come to.

Nothing that a receipt says of itself can turn a token into a pass. Another fingerprint only turns a small error from
an accusation into an open question.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from foredraft.cluster.api.receipts import Departure, Excuse, Objection, Receipt, Signed, Verdict
from foredraft.decoding.output import Doubt, Origin
from foredraft.decoding.request import Rejection

# benchmarks/audit_tolerance.py measures what these rest on, and docs/receipts.md has its results.
MAX_ROUNDING_ERROR = 0.5
# Rounding seldom comes near a tolerance. All errors together may have it twice, and once more for so many tokens.
_TOKENS_PER_TOLERANCE = 100


@dataclass(frozen=True)
class Comparison:
    """How the auditing server stands to the one that wrote the receipt."""

    same_fingerprint: bool
    exact: bool  # Its logits are bit for bit those that the receipt claims.
    tolerance: float  # The auditor's own.


def excuse(doubt: Doubt, comparison: Comparison) -> Excuse:
    """What explains a doubted token."""
    if doubt.allowed:
        return Excuse.RULE
    # A token that lost a tie has an error of 0, and no tolerance must not excuse even that.
    if comparison.tolerance > 0 and doubt.error <= comparison.tolerance:
        return Excuse.ROUNDING
    return Excuse.UNPROVEN if not comparison.exact and doubt.error <= MAX_ROUNDING_ERROR else Excuse.NONE


def model_objections(receipt: Receipt) -> Iterator[Objection]:
    """Object if the reply is from another model than the one that was asked for."""
    asked, named = receipt.query.model, receipt.issued.identity
    last_part = PurePath(named.target[-1024:]).name  # The caller chose its length, and a path is split at every slash.
    if asked and asked not in (named.target, last_part, named.served_model_name):
        yield Objection(
            Verdict.INCONSISTENT, f"the request is for {asked[:200]!r}, but the reply is from {named.target[:200]!r}"
        )


def signature_objections(signed: Signed, has_trusted_keys: bool) -> Iterator[Objection]:
    """Object unless a key that the auditor trusts has signed. To one who names no key, a signature proves nothing."""
    reasons = {
        Signed.NOT: "the receipt is not signed",
        Signed.INVALID: "the signature fails: the receipt is not what was signed",
        Signed.BY_UNKNOWN_KEY: "the receipt is signed with another key than the trusted one",
    }
    if has_trusted_keys and signed in reasons:
        yield Objection(Verdict.INCONSISTENT, reasons[signed])


def token_objections(
    receipt: Receipt, departures: Sequence[Departure], checked: int, comparison: Comparison
) -> Iterator[Objection]:
    """Object to the first departure that has no excuse, or else to excuses that do not hold up together."""
    by_excuse = {kind: [each for each in departures if each.excuse is kind] for kind in Excuse}
    if violations := by_excuse[Excuse.NONE]:
        yield Objection(Verdict.INCONSISTENT, _describe(violations[0]))
        return
    if unproven := by_excuse[Excuse.UNPROVEN]:
        yield Objection(
            Verdict.INCONCLUSIVE,
            f"{_describe(unproven[0])}; {len(unproven)} in all are off by at most "
            f"{max(each.error for each in unproven):.3g}, which other kernels could explain, and so could steering",
        )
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


def _describe(departure: Departure) -> str:
    return f"token {departure.position} is {departure.token_text!r}, where the target picks {departure.pick_text!r}"
