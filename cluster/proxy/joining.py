"""Joining the messages that have piled up while a client, or the proxy itself, was busy."""

from collections.abc import Iterator

from starlette.types import Message

from foredraft.protos.decoder_pb2 import GenerateResponse

MOST_BYTES = 64 * 1024  # Of what is joined. A client has a deadline for each write, and a limit on a message's size.


def join_responses(backlog: list[bytes]) -> Iterator[bytes]:
    """A gRPC stream's serialised messages, with one for each choice in each run of them."""
    for run in _runs(backlog):
        if len(run) == 1:
            yield run[0]
            continue
        by_choice: dict[int, GenerateResponse] = {}
        for message in map(GenerateResponse.FromString, run):
            joined = by_choice.setdefault(message.index, GenerateResponse())
            for name in ("text", "content", "reasoning_content"):  # Merging replaces a string.
                setattr(message, name, getattr(joined, name) + getattr(message, name))
            joined.MergeFrom(message)
        yield from (joined.SerializeToString() for joined in by_choice.values())


def join_bodies(backlog: list[Message]) -> Iterator[Message]:
    """An HTTP response's ASGI messages, with one for each run of its body."""
    yield from (message for message in backlog if message["type"] == "http.response.start")
    parts = [message for message in backlog if message["type"] == "http.response.body"]
    runs = list(_runs([part.get("body", b"") for part in parts]))
    for number, run in enumerate(runs, 1):
        more_follows = number < len(runs) or parts[-1].get("more_body", False)
        yield {"type": "http.response.body", "body": b"".join(run), "more_body": more_follows}


def _runs(pieces: list[bytes]) -> Iterator[list[bytes]]:
    """Consecutive pieces, up to `MOST_BYTES` together. A larger piece is a run of its own."""
    run: list[bytes] = []
    size = 0
    for piece in pieces:
        if run and size + len(piece) > MOST_BYTES:
            yield run
            run, size = [], 0
        run.append(piece)
        size += len(piece)
    if run:
        yield run
