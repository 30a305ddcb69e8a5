"""Bounds on the requests that a proxy holds, over both fronts together."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from foredraft.cluster import limits
from foredraft.cluster.api.offload import LARGE_INPUT
from foredraft.cluster.proxy.waiting_room import WaitingRoom
from foredraft.decoding.errors import OverloadedError, SlowCallerError


class Uploads:
    def __init__(self) -> None:
        self._unfinished = WaitingRoom(limits.MAX_UNFINISHED_UPLOADS, limits.UPLOAD_SECONDS)
        self._held_bytes = 0

    @asynccontextmanager
    async def arriving(self) -> AsyncIterator[None]:
        """Bound the wait for the rest of a request."""
        try:
            async with self._unfinished.stay():
                yield
        except TimeoutError:
            raise SlowCallerError(
                f"the request did not arrive whole: it has {limits.UPLOAD_SECONDS} s for that, "
                f"or less while more than {limits.MAX_UNFINISHED_UPLOADS} are unfinished"
            ) from None

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count a request's bytes for as long as its call lasts. A small request is never refused."""
        if size > LARGE_INPUT and self._held_bytes + size > limits.MAX_HELD_BYTES:
            raise OverloadedError(f"the open calls' requests take all of the {limits.MAX_HELD_BYTES} bytes for them")
        self._held_bytes += size
        try:
            yield
        finally:
            self._held_bytes -= size
