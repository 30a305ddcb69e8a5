"""Whether the service takes calls, as a proxy sees it. Any number of checks and watches cost a replica one call."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

ANSWER_SECONDS = 3.0  # A replica that takes longer to answer is as good as down.
POLL_SECONDS = 0.25  # While anyone watches.


class Health:
    def __init__(self, ask_replica: Callable[[], Awaitable[bool]], is_stopping: Callable[[], bool]) -> None:
        self._ask_replica = ask_replica
        self._is_stopping = is_stopping
        self._asking: asyncio.Task[bool] | None = None
        self._polling: asyncio.Task[None] | None = None
        self._watches: set[asyncio.Queue[bool | None]] = set()  # None ends a watch.
        self._reported: bool | None = None  # What every watch was told last.

    async def check(self) -> bool:
        if self._asking is None or self._asking.done():
            self._asking = _shared_task(self._ask())
        return await asyncio.shield(self._asking)

    async def watch(self) -> AsyncGenerator[bool, None]:
        """The health now, and then each change. It ends when the proxy is about to stop."""
        changes: asyncio.Queue[bool | None] = asyncio.Queue()
        self._watches.add(changes)
        if self._polling is None or self._polling.done():
            self._polling = _shared_task(self._poll())
        elif self._reported is not None:
            changes.put_nowait(self._reported)
        try:
            while (serving := await changes.get()) is not None:
                yield serving
        finally:
            self._watches.discard(changes)

    async def _ask(self) -> bool:
        try:
            return await asyncio.wait_for(self._ask_replica(), ANSWER_SECONDS)
        except Exception:  # There is no replica, or it has died, hangs or is swamped.
            return False

    async def _poll(self) -> None:
        while self._watches:
            stopping = self._is_stopping()  # Read first, so that a watch hears of the last change before it ends.
            serving = await self.check()
            if serving != self._reported:
                self._reported = serving
                self._tell(serving)
            await asyncio.sleep(POLL_SECONDS)
            if stopping:
                self._tell(None)
                break
        self._reported = None

    def _tell(self, news: bool | None) -> None:
        for changes in self._watches:
            changes.put_nowait(news)


def _shared_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that belongs to no call. Serve would otherwise take the first caller's context for its own."""
    return asyncio.create_task(work, context=contextvars.Context())
