"""The proxy's end of the relay."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Coroutine, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple

Batch = dict[int, list[Any]]  # Messages, by the number of their inbox.


class Address(NamedTuple):
    proxy: Hashable  # No other proxy has the same, not even one that takes this one's place.
    inbox: int


class Relayed(NamedTuple):
    """A request as a proxy passes it on."""

    body: bytes
    reply_to: Address


class Inbox:
    """The messages of one call that wait to be written to its client. A reply's size is their only bound."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.has_had_delivery = False
        self._messages: list[Any] = []
        self._changed = asyncio.Event()

    def put(self, messages: list[Any]) -> None:
        self._messages += messages
        self._changed.set()

    @asynccontextmanager
    async def during(self, call: Coroutine[Any, Any, object]) -> AsyncIterator[AsyncIterator[list[Any]]]:
        """Run the call to the replica, and give the messages until it ends. To leave the block cancels it.

        Each step gives all that have come since the last, so a slow reader can join them.
        """
        task = asyncio.create_task(call)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            yield self._backlogs(task)
        finally:
            if task.cancel():
                await asyncio.wait([task])

    async def _backlogs(self, call: asyncio.Task[object]) -> AsyncIterator[list[Any]]:
        while self._messages or not call.done():
            await self._changed.wait()
            self._changed.clear()
            if self._messages:
                backlog, self._messages = self._messages, []
                yield backlog
        call.result()


class Inboxes:
    def __init__(self, proxy: Hashable) -> None:
        self._proxy = proxy
        self._numbers = itertools.count()
        self._open: dict[int, Inbox] = {}

    @contextmanager
    def open(self) -> Iterator[Inbox]:
        number = next(self._numbers)
        self._open[number] = Inbox(Address(self._proxy, number))
        try:
            yield self._open[number]
        finally:
            del self._open[number]

    def deliver(self, batch: Batch) -> None:
        """Messages for a call that has been cancelled are dropped."""
        for number, messages in batch.items():
            if inbox := self._open.get(number):
                inbox.has_had_delivery = True
                inbox.put(messages)
