"""The replica's end of the relay."""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

from foredraft.cluster.relay.inbox import Address, Batch
from foredraft.decoding.errors import UnavailableError, first_line

logger = logging.getLogger(__name__)

Deliver = Callable[[Batch], Awaitable[object]]  # Returns once a proxy's inboxes have the batch.

MAX_UNSENT = 8  # Messages of one stream in one batch. A stream that has more waits, and the engine joins its tokens.
PROBE_SECONDS = 2.0
_MOST_PROXIES = 1024  # Whose couriers are kept. Proxies come and go with their nodes.


class Outlet:
    """One stream's way to its inbox. Messages arrive in order and once, or else it raises `UnavailableError`."""

    def __init__(self, courier: "_Courier", inbox: int) -> None:
        self.inbox = inbox
        self.sender = secrets.token_hex(8)
        self.broken = False
        self._unsent: list[Any] = []
        self._courier = courier
        self._undelivered = 0  # The unsent, and those on their way.
        self._progress = asyncio.Event()

    async def send(self, message: Any) -> None:
        self._check_unbroken()
        self._unsent.append(message)
        self._undelivered += 1
        self._courier.enqueue(self)
        while len(self._unsent) >= MAX_UNSENT:
            await self._wait()

    async def flush(self) -> None:
        self._check_unbroken()
        while self._undelivered:
            await self._wait()

    async def until_broken(self) -> None:
        """Return once the proxy is found to be lost, which a call that sends nothing would never notice."""
        while not self.broken:
            await asyncio.sleep(PROBE_SECONDS)
            self._courier.enqueue(self)

    def take_unsent(self) -> list[Any]:
        taken, self._unsent = self._unsent, []
        self._progress.set()
        return taken

    def confirm(self, count: int) -> None:
        self._undelivered -= count
        self._progress.set()

    def break_off(self) -> None:
        """Send nothing more. A failed delivery may or may not have arrived, so what follows could leave a gap."""
        self.broken = True
        self.take_unsent()

    async def _wait(self) -> None:
        self._progress.clear()
        await self._progress.wait()
        self._check_unbroken()

    def _check_unbroken(self) -> None:
        if self.broken:
            raise UnavailableError("the replica cannot reach the proxy")


class _Courier:
    """Takes batches to one proxy, one at a time. So they keep their order, and grow when the proxy is slow."""

    def __init__(self, deliver: Deliver) -> None:
        self._deliver = deliver
        self._waiting: dict[Outlet, None] = {}  # An ordered set.
        self._delivering: asyncio.Task[None] | None = None

    def enqueue(self, outlet: Outlet) -> None:
        self._waiting[outlet] = None
        if self._delivering is None:
            # In one call's context, Ray would cancel a delivery together with that call.
            self._delivering = asyncio.create_task(self._deliver_all(), context=contextvars.Context())

    async def _deliver_all(self) -> None:
        while self._waiting:
            load = {outlet: outlet.take_unsent() for outlet in self._waiting if not outlet.broken}
            self._waiting.clear()
            try:
                await self._deliver([(outlet.inbox, outlet.sender, messages) for outlet, messages in load.items()])
            except Exception as error:
                logger.warning("a delivery to a proxy failed, and ends %d calls: %s", len(load), first_line(error))
                for outlet in load:
                    outlet.break_off()
            else:
                for outlet, messages in load.items():
                    outlet.confirm(len(messages))
        self._delivering = None


class Couriers:
    def __init__(self, connect: Callable[[Any], Deliver]) -> None:
        """`connect` takes the proxy of an `Address`."""
        self._to: Callable[[Hashable], _Courier] = lru_cache(_MOST_PROXIES)(lambda proxy: _Courier(connect(proxy)))

    @asynccontextmanager
    async def open(self, address: Address) -> AsyncIterator[Outlet]:
        """Give an outlet to this address. The block ends once its messages are delivered, before any error."""
        outlet = Outlet(self._to(address.proxy), address.inbox)
        try:
            yield outlet
        except Exception:  # Not a cancellation, after which nobody reads them.
            await outlet.flush()
            raise
        await outlet.flush()
