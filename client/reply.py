"""What a call returns."""

from dataclasses import dataclass
from typing import Self

from foredraft.protos import decoder_pb2 as pb

_ORIGINS = {number: name.removeprefix("ORIGIN_").lower() for name, number in pb.Origin.items()}
_FINISH_REASONS = {number: name.removeprefix("FINISH_REASON_").lower() for name, number in pb.FinishReason.items()}
_GUARANTEES = {number: name for name, number in pb.Guarantee.items()}


@dataclass(frozen=True)
class Reply:
    """A whole choice, or from a stream, what one choice has gained. `decoder.proto` describes each field."""

    index: int
    text: str
    token_ids: list[int]
    origins: list[str]  # "alone", "accepted", "corrected" or "relaxed", for each token.
    logprobs: list[pb.Logprob]

    # In a stream, on a choice's first reply only.
    seed: int | None
    fingerprint: str | None

    # In a stream, on a choice's last reply only.
    finish_reason: str | None  # "stop" or "length".
    guarantee: str | None  # "SAME_TOKENS", "SAME_DISTRIBUTION" or "APPROXIMATE".
    usage: pb.Usage  # Zeros until then, as in the next.
    speculation: pb.SpeculationStats
    receipt: pb.Receipt | None  # If it was asked for. It covers the whole choice.

    other_choices: list[Self]

    @property
    def choices(self) -> list[Self]:
        """All `n` choices of a call that was not streamed. This reply is the first."""
        return [self, *self.other_choices]

    @classmethod
    def from_message(cls, message: pb.GenerateResponse) -> Self:
        last = message.finish_reason != pb.FINISH_REASON_UNSPECIFIED
        return cls(
            index=message.index,
            text=message.text,
            token_ids=list(message.token_ids),
            origins=[_ORIGINS.get(origin, "unknown") for origin in message.origins],
            logprobs=list(message.logprobs),
            seed=message.seed if message.HasField("seed") else None,
            fingerprint=message.fingerprint or None,
            finish_reason=_FINISH_REASONS.get(message.finish_reason, "unknown") if last else None,
            guarantee=_GUARANTEES.get(message.guarantee, "UNKNOWN") if last else None,
            usage=message.usage,
            speculation=message.speculation,
            receipt=message.receipt if message.HasField("receipt") else None,
            other_choices=[cls.from_message(choice) for choice in message.other_choices],
        )
