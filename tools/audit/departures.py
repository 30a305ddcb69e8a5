"""The findings of a receipt's audit, for a terminal and as JSON."""

import base64
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from foredraft.client import Departure, Findings
from foredraft.protos import decoder_pb2 as pb

_SHOWN_AFTER_A_VIOLATION = 5
_EXCUSES = {
    "none": "VIOLATION",
    "rule": "allowed by the rule",
    "rounding": "rounding",
    "unproven": "rounding, or steering",
}


def as_text(receipt: pb.Receipt, findings: Findings) -> str:
    counts = Counter(each.excuse for each in findings.departures)
    tally = [f"{findings.checked_tokens - counts.total()} of {findings.checked_tokens} tokens are the target's picks"]
    if counts["rule"]:
        rule = receipt.request.speculation.WhichOneof("rule")
        tally.append(f"{counts['rule']} are allowed by the {rule} rule, as the reply said")
    if counts["rounding"]:
        tally.append(f"{counts['rounding']} are within the tolerance")
    return "\n".join(
        [
            f"{findings.verdict}: {'; '.join(tally)}",
            *(f"  {reason}" for reason in findings.reasons),
            f"target: {findings.target}, fingerprint {findings.fingerprint}",
            f"check: logits may be off by {findings.tolerance:g}" if findings.tolerance else "check: exact",
            f"signature: {_signature(receipt, findings.signed)}",
            *findings.notes,
            *_table(findings.departures),
        ]
    )


def as_json(findings: Findings) -> dict[str, Any]:
    def finite(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: None if value == math.inf else value for name, value in pairs}  # JSON has no infinity.

    return asdict(findings, dict_factory=finite)


def _signature(receipt: pb.Receipt, signed: str) -> str:
    key, when = base64.b64encode(receipt.public_key).decode(), receipt.signed_at
    return {
        "not": "none",
        "invalid": "FAILS: the receipt is not what was signed",
        "by_unknown_key": f"valid, but its key {key} was not given as a --key",
        "by_trusted_key": f"valid, by the trusted key {key}, at {when!r:.40}",
    }.get(signed, "not checked by this server")


def _table(departures: list[Departure]) -> Iterator[str]:
    if not departures:
        return
    first = next((at for at, each in enumerate(departures) if each.excuse == "none"), len(departures))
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


def _row(each: Departure) -> tuple[str, ...]:
    pick = f"{each.pick_id} {each.pick_text!r}" if each.pick_id is not None else "none"
    numbers = (f"{value:.3g}" for value in (each.margin, each.error))
    return str(each.position), f"{each.token_id} {each.token_text!r}", pick, *numbers, _EXCUSES.get(each.excuse, "")
