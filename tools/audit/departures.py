"""The findings of a receipt's audit, for a terminal and as JSON."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from foredraft.client import Departure, Findings
from foredraft.decoding.request import Sampling
from foredraft.protos import decoder_pb2 as pb

_SHOWN_AFTER_A_VIOLATION = 5
_EXCUSES = {"none": "VIOLATION", "rule": "allowed by the rule", "rounding": "rounding"}


def as_text(receipt: pb.Receipt, findings: Findings) -> str:
    counts = Counter(each.excuse for each in findings.departures)
    tally = [f"{findings.checked_tokens - counts.total()} of {findings.checked_tokens} tokens are the target's picks"]
    if counts["rule"]:
        rule = receipt.request.speculation.WhichOneof("rule")
        tally.append(f"{counts['rule']} are allowed by the {rule} rule, as the reply said")
    if counts["rounding"]:
        tally.append(f"{counts['rounding']} are within the tolerance")
    same = receipt.fingerprint == findings.fingerprint
    fingerprints = "as on the receipt" if same else f"but the receipt has {receipt.fingerprint!r:.66}"
    return "\n".join(
        [
            f"{findings.verdict}: {'; '.join(tally)}",
            *(f"  {reason}" for reason in findings.reasons),
            f"target: {findings.target}, fingerprint {findings.fingerprint}, {fingerprints}",
            f"left to the server that wrote it: {_servers_choices(receipt)}",
            f"check: logits may be off by {findings.tolerance:g}" if findings.tolerance else "check: exact",
            *_table(findings.departures),
        ]
    )


def as_json(findings: Findings) -> dict[str, Any]:
    def finite(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: None if value == math.inf else value for name, value in pairs}  # JSON has no infinity.

    return asdict(findings, dict_factory=finite)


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
