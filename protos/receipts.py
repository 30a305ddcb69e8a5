"""What the server and the client must agree on about a receipt. docs/receipts.md defines both."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from google.protobuf import json_format

from foredraft.protos import decoder_pb2 as pb

FORMAT, VERSION = "foredraft-receipt", 1


def record_request(receipt: pb.Receipt, request: pb.GenerateRequest) -> None:
    """Put the request into the receipt, less what cannot change the reply. The salt is a secret besides."""
    receipt.request.CopyFrom(request)
    for name in ("cache_salt", "receipt", "resume"):
        receipt.request.ClearField(name)
    if request.HasField("resume"):  # An audit must know, since the seed and the date may then be a server's.
        receipt.request.resume.SetInParent()
    if receipt.request.speculation.prediction:
        receipt.request.speculation.ClearField("prediction")


def record_reply(receipt: pb.Receipt, pieces: Sequence[pb.GenerateResponse]) -> None:
    """Put a choice into the receipt, from all of its messages. They need no tokens."""
    receipt.text = "".join(piece.text for piece in pieces)
    calls: defaultdict[int, list[pb.ToolCallPart]] = defaultdict(list)
    for part in (part for piece in pieces for part in piece.tool_calls):
        calls[part.index].append(part)
    message = pb.ChatMessage(
        content="".join(piece.content for piece in pieces),
        reasoning_content="".join(piece.reasoning_content for piece in pieces),
        tool_calls=[
            pb.ToolCall(name="".join(part.name for part in parts), arguments="".join(part.arguments for part in parts))
            for parts in calls.values()
        ],
    )
    receipt.ClearField("message")
    if message not in (pb.ChatMessage(), pb.ChatMessage(content=receipt.text)):
        receipt.message.CopyFrom(message)


def as_json(receipt: pb.Receipt) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION} | json_format.MessageToDict(receipt, preserving_proto_field_name=True)


def from_json(fields: object) -> pb.Receipt:
    """Check the form, or raise a ValueError whose message follows the receipt's name."""
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f'is not a receipt: it lacks "format": "{FORMAT}"')
    if (version := fields.get("version")) != VERSION or isinstance(version, bool):
        raise ValueError(f"has the version {version!r:.20}, and this Foredraft reads the number {VERSION}")
    try:
        json.dumps(fields, ensure_ascii=False).encode()  # protobuf meets a lone surrogate with a SystemError.
    except (UnicodeEncodeError, RecursionError):
        raise ValueError("is damaged: it holds half of a surrogate pair, or is nested too deeply") from None
    try:
        return json_format.ParseDict(
            {name: fields[name] for name in fields if name not in ("format", "version")}, pb.Receipt()
        )
    except (json_format.ParseError, OverflowError) as error:
        cause = str(error).partition("\n")[0]  # It quotes the file.
        raise ValueError(f"is damaged, or from a newer Foredraft: {cause!r:.300}") from None


def signed_bytes(receipt: pb.Receipt) -> bytes:
    """What a signature covers: all else. It is JSON, since protobuf does not promise one encoding of a message."""
    fields = as_json(receipt)
    fields.pop("signature", None)
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
