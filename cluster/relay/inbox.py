"""The proxy's end of the relay."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Coroutine, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple

from foredraft.decoding.errors import UnavailableError

Batch = list[tuple[int, str, list[Any]]]  # For each stream: the number of its inbox, its sender, and its messages.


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
        self.sender: str | None = None  # Of the first messages.
        self._has_two_senders = False
        self._messages: list[Any] = []
        self._changed = asyncio.Event()

    def put(self, sender: str, messages: list[Any]) -> None:
        """Add messages, or fail the call if they are from a second sender.

        There can be one, since Serve tries another replica if it does not hear that the first has begun.
        """
        self.sender = self.sender or sender
        self._has_two_senders |= sender != self.sender
        if not self._has_two_senders:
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
        while self._messages or not (call.done() or self._has_two_senders):
            await self._changed.wait()
            self._changed.clear()
            if self._messages:
                backlog, self._messages = self._messages, []
                yield backlog
        if self._has_two_senders:
            raise UnavailableError("the replica was lost")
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
        """Put each stream's messages into its inbox. Those of a call that has been cancelled are dropped."""
        for number, sender, messages in batch:
            if messages and (inbox := self._open.get(number)):
                inbox.put(sender, messages)
