"""What an audit returns."""

from dataclasses import dataclass, field

from foredraft.client.reply import word
from foredraft.protos import decoder_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Departure:
    """A token that the target would not have picked. `decoder.proto` describes each field."""

    position: int
    token_id: int
    token_text: str
    pick_id: int | None
    pick_text: str
    margin: float
    error: float
    excuse: str  # "none", "rule", "rounding" or "unproven".


@dataclass(frozen=True, kw_only=True)
class Findings:
    verdict: str  # "consistent", "inconsistent" or "inconclusive".
    reasons: list[str]
    target: str
    fingerprint: str
    tolerance: float
    checked_tokens: int
    departures: list[Departure]
    signed: str = "not"  # Or "invalid", "by_unknown_key" or "by_trusted_key"; "unknown" from a server of release 0.1.0.
    notes: list[str] = field(default_factory=list)


def read_findings(message: pb.AuditResponse) -> Findings:
    return Findings(
        verdict=word(pb.Verdict, message.verdict, unknown="inconclusive"),
        reasons=list(message.reasons),
        target=message.target,
        fingerprint=message.fingerprint,
        tolerance=message.tolerance,
        checked_tokens=message.checked_tokens,
        signed=word(pb.Signed, message.signed),
        notes=list(message.notes),
        departures=[
            Departure(
                position=each.position,
                token_id=each.token_id,
                token_text=each.token_text,
                pick_id=each.pick_id if each.HasField("pick_id") else None,
                pick_text=each.pick_text,
                margin=each.margin,
                error=each.error,
                excuse=word(pb.Excuse, each.excuse),
            )
            for each in message.departures
        ],
    )
