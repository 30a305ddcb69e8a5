"""Answering a query in a dialect whose streams have named events: whole, or as a stream that is never long silent."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Protocol

from fastapi.responses import StreamingResponse

from foredraft.cluster.api.query import Chunk, Query
from foredraft.cluster.api.service import Reply, Service
from foredraft.cluster.http.events import Json, event_stream
from foredraft.cluster.http.large_json import LargeJsonResponse
from foredraft.cluster.http.receipts import Receipts
from foredraft.decoding.errors import ForedraftError

HEARTBEAT_SECONDS = 10.0  # Clients and load balancers give up on a stream after a minute or more of silence.


class Writer(Protocol):
    """Writes one reply in a dialect. A whole reply is what its events add up to, so the two cannot differ."""

    def begin(self) -> list[Json]: ...

    def take(self, chunk: Chunk, receipt: Json) -> list[Json]:
        """The events that a chunk adds, which may be none. Those of the last end the stream, with `receipt`'s field."""

    def heartbeat(self) -> list[Json]: ...

    def fail(self, error: ForedraftError) -> list[Json]: ...

    def encode(self, events: list[Json]) -> str:
        """The events as they are sent. Each goes through here once, in order."""

    def whole(self) -> Json: ...


@asynccontextmanager
async def answer(
    service: Service, query: Query, receipts: Receipts, new_writer: Callable[[Reply], Writer], *, stream: bool
) -> AsyncIterator[StreamingResponse]:
    """Give the response, for a `CancellableResponse` to send."""
    async with service.open(query) as reply:
        writer = new_writer(reply)
        if stream:
            async with aclosing(_with_heartbeats(_events(reply, writer, receipts), writer)) as events:
                yield event_stream(events)
        else:
            async with aclosing(reply.chunks()) as chunks:
                async for chunk in chunks:
                    writer.take(chunk, await receipts.of(reply, chunk))
            yield LargeJsonResponse(writer.whole())


async def _events(reply: Reply, writer: Writer, receipts: Receipts) -> AsyncGenerator[list[Json], None]:
    yield writer.begin()
    try:
        async with aclosing(reply.chunks()) as chunks:
            async for chunk in chunks:
                if events := writer.take(chunk, await receipts.of(reply, chunk)):
                    yield events
    except ForedraftError as error:  # The status line is gone, so the error is an event.
        yield writer.fail(error)


async def _with_heartbeats(batches: AsyncGenerator[list[Json], None], writer: Writer) -> AsyncGenerator[str, None]:
    """The batches as text, with a heartbeat wherever the next is long in coming: in a queue, a prefill or a thought."""
    async with aclosing(batches):
        while True:
            # A timeout around `anext` would cancel the reply, so it runs as a task.
            coming = asyncio.ensure_future(anext(batches, None))
            try:
                await asyncio.wait([coming], timeout=HEARTBEAT_SECONDS)
                while not coming.done():
                    yield writer.encode(writer.heartbeat())
                    await asyncio.wait([coming], timeout=HEARTBEAT_SECONDS)
            finally:
                if coming.cancel():
                    await asyncio.gather(coming, return_exceptions=True)
            if (events := coming.result()) is None:
                return
            yield writer.encode(events)
