"""A bound on how many calls wait for something, and for how long."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_SHORTEST_STAY_SECONDS = 2.0  # So that in a burst of quick calls none is pushed out.


class WaitingRoom:
    """Holds calls that wait. When it is full, a newcomer pushes out the oldest, so none can keep others out."""

    def __init__(self, size: int, seconds: float) -> None:
        self._size = size
        self._seconds = seconds
        self._arrivals: dict[asyncio.Timeout, float] = {}  # Oldest first.

    @asynccontextmanager
    async def stay(self) -> AsyncIterator[None]:
        """Raise `TimeoutError` from the block once its time is up or it is pushed out."""
        async with asyncio.timeout(self._seconds) as timeout:
            self._arrivals[timeout] = asyncio.get_running_loop().time()
            if len(self._arrivals) > self._size:
                self._push_out_oldest()
            try:
                yield
            finally:
                self._arrivals.pop(timeout, None)

    def _push_out_oldest(self) -> None:
        oldest = next(iter(self._arrivals))
        arrival = self._arrivals.pop(oldest)
        if not oldest.expired():
            oldest.reschedule(arrival + min(_SHORTEST_STAY_SECONDS, self._seconds))
