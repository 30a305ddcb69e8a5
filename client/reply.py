"""What a call returns."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

from foredraft.protos import decoder_pb2 as pb


@dataclass(frozen=True, kw_only=True)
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
    echo: pb.Echo | None = None
    date: str | None = None

    # In a stream, on a choice's last reply only.
    finish_reason: str | None  # "stop" or "length".
    guarantee: str | None  # "SAME_TOKENS", "SAME_DISTRIBUTION" or "APPROXIMATE".
    usage: pb.Usage  # Zeros until then, as in the next.
    speculation: pb.SpeculationStats
    receipt: pb.Receipt | None  # If it was asked for. It covers the whole choice.

    other_choices: list[Self]

    # For a chat, what the text comes to.
    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[pb.ToolCallPart] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn of a reply that was not streamed, to be added to the chat."""
        calls = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in self.tool_calls]
        return {
            "role": "assistant",
            "content": self.content,
            "reasoning_content": self.reasoning_content,
            "tool_calls": calls,
        }

    @property
    def choices(self) -> list[Self]:
        """All `n` choices of a call that was not streamed. This reply is the first."""
        return [self, *self.other_choices]


def read_reply(message: pb.GenerateResponse) -> Reply:
    last = message.finish_reason != pb.FINISH_REASON_UNSPECIFIED
    guarantee = pb.Guarantee.DESCRIPTOR.values_by_number.get(message.guarantee)
    return Reply(
        index=message.index,
        text=message.text,
        token_ids=list(message.token_ids),
        origins=[word(pb.Origin, origin) for origin in message.origins],
        logprobs=list(message.logprobs),
        seed=message.seed if message.HasField("seed") else None,
        fingerprint=message.fingerprint or None,
        finish_reason=word(pb.FinishReason, message.finish_reason) if last else None,
        guarantee=(guarantee.name if guarantee else "UNKNOWN") if last else None,
        usage=message.usage,
        speculation=message.speculation,
        receipt=message.receipt if message.HasField("receipt") else None,
        other_choices=[read_reply(choice) for choice in message.other_choices],
        content=message.content,
        reasoning_content=message.reasoning_content,
        tool_calls=list(message.tool_calls),
        echo=message.echo if message.HasField("echo") else None,
        date=message.date or None,
    )


@cache  # It is asked for each token.
def word(enum: Any, number: int, unknown: str = "unknown") -> str:
    """A value's name without its enum's, such as "stop". A newer server may send one that has no name here."""
    values = enum.DESCRIPTOR.values_by_number
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    return values[number].name.removeprefix(prefix).lower() if number and number in values else unknown
