"""The findings of a receipt's audit, for a terminal and as JSON."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from foredraft.decoding.request import Sampling
from foredraft.protos import decoder_pb2 as pb

_SHOWN_AFTER_A_VIOLATION = 5
_EXCUSES = {pb.EXCUSE_NONE: "VIOLATION", pb.EXCUSE_RULE: "allowed by the rule", pb.EXCUSE_ROUNDING: "rounding"}


def verdict_of(findings: pb.AuditResponse) -> str:
    return {pb.VERDICT_CONSISTENT: "consistent", pb.VERDICT_INCONSISTENT: "inconsistent"}.get(
        findings.verdict, "inconclusive"
    )


def as_text(receipt: pb.Receipt, findings: pb.AuditResponse) -> str:
    counts = Counter(each.excuse for each in findings.departures)
    tally = [f"{findings.checked_tokens - counts.total()} of {findings.checked_tokens} tokens are the target's picks"]
    if counts[pb.EXCUSE_RULE]:
        rule = receipt.request.speculation.WhichOneof("rule")
        tally.append(f"{counts[pb.EXCUSE_RULE]} are allowed by the {rule} rule, as the reply said")
    if counts[pb.EXCUSE_ROUNDING]:
        tally.append(f"{counts[pb.EXCUSE_ROUNDING]} are within the tolerance")
    same = receipt.fingerprint == findings.fingerprint
    fingerprints = "as on the receipt" if same else f"but the receipt has {receipt.fingerprint!r:.66}"
    return "\n".join(
        [
            f"{verdict_of(findings)}: {'; '.join(tally)}",
            *(f"  {reason}" for reason in findings.reasons),
            f"target: {findings.target}, fingerprint {findings.fingerprint}, {fingerprints}",
            f"left to the server that wrote it: {_servers_choices(receipt)}",
            f"check: logits may be off by {findings.tolerance:g}" if findings.tolerance else "check: exact",
            *_table(list(findings.departures)),
        ]
    )


def as_json(findings: pb.AuditResponse) -> dict[str, Any]:
    return {
        "verdict": verdict_of(findings),
        "reasons": list(findings.reasons),
        "target": findings.target,
        "fingerprint": findings.fingerprint,
        "tolerance": findings.tolerance,
        "checked_tokens": findings.checked_tokens,
        "departures": [
            {
                "position": each.position,
                "token_id": each.token_id,
                "token_text": each.token_text,
                "pick_id": each.pick_id if each.HasField("pick_id") else None,
                "pick_text": each.pick_text,
                "margin": each.margin if math.isfinite(each.margin) else None,  # JSON has no infinity.
                "error": each.error if math.isfinite(each.error) else None,
                "excuse": pb.Excuse.Name(each.excuse).removeprefix("EXCUSE_").lower(),
            }
            for each in findings.departures
        ],
    }


def _servers_choices(receipt: pb.Receipt) -> str:
    """A default such as a top-k is consistent with any request that leaves it unset, so it must be in plain sight."""
    chosen = [
        f"{field.name} {value}"
        for field, value in receipt.sampling_defaults.ListFields()
        if not receipt.request.sampling.HasField(field.name)
        and (field.name == "seed" or value != getattr(Sampling(), field.name))
    ]
    if receipt.max_tokens != receipt.request.stopping.max_tokens:
        chosen.append(f"max_tokens {receipt.max_tokens}")
    return ", ".join(chosen) or "nothing"


def _table(departures: list[pb.Departure]) -> Iterator[str]:
    if not departures:
        return
    first = next((at for at, each in enumerate(departures) if each.excuse == pb.EXCUSE_NONE), len(departures))
    shown = departures[: first + 1 + _SHOWN_AFTER_A_VIOLATION]
    rows = [("position", "token", "the target's pick", "margin", "error", ""), *map(_row, shown)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    yield from ["", *lines[: first + 2]]
    if later := len(departures[first + 1 :]):
        yield f"\nA changed token changes the context and the noise of all that follow. Of those, {later} differ too:"
        yield from lines[first + 2 :]
        if len(shown) < len(departures):
            yield "... (--json lists them all)"


def _row(each: pb.Departure) -> tuple[str, ...]:
    pick = f"{each.pick_id} {each.pick_text!r}" if each.HasField("pick_id") else "none"
    numbers = (f"{value:.3g}" for value in (each.margin, each.error))
    return str(each.position), f"{each.token_id} {each.token_text!r}", pick, *numbers, _EXCUSES.get(each.excuse, "")
