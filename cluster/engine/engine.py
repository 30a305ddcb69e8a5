"""Requests in, tokens out, whatever happens to the actors in between. It lives on the replica's event loop."""

import asyncio
import contextvars
import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from foredraft.actors.reports import TargetInfo
from foredraft.cluster.api.source import Reservation
from foredraft.cluster.api.tenants import CALLER
from foredraft.cluster.config import Config
from foredraft.cluster.engine.child import Child
from foredraft.cluster.engine.launcher import Launcher
from foredraft.cluster.engine.ledger import Ledger
from foredraft.cluster.engine.shares import Shares
from foredraft.cluster.engine.supervisor import Supervisor
from foredraft.cluster.telemetry.metrics import PUBLISH_SECONDS, Metrics
from foredraft.cluster.telemetry.request_log import Outcome
from foredraft.decoding.errors import (
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    RateLimitError,
    UnavailableError,
)
from foredraft.decoding.output import Delta, Outbox, Refusal
from foredraft.decoding.request import Request

_DRAIN_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Load:
    """What a replica is doing at one moment. `decoder.proto` describes each field."""

    running: int
    queued: int
    open_requests: int
    target_pages_used: int
    target_pages: int
    drafter_pages_used: int
    target_restarts: int
    drafter_restarts: int
    drafter_ready: bool


@dataclass
class _Call:
    """The requests of one `generate`, and their deltas on the way to it."""

    unfinished: set[str]  # Requests whose last delta has not been yielded.
    outbox: Outbox = field(default_factory=Outbox)
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # Wakes `generate`.


class Engine:
    """The fronts' `TokenSource`, and the supervisor's `Listener`.

    A request waits in the shares for its turn. It is in the ledger from then until the target has ended it, and in
    `_calls` until its caller has read that end.
    """

    def __init__(self, config: Config, launcher: Launcher) -> None:
        self._shares = Shares(config.capacity, config.max_running, time.monotonic)
        self._supervisor = Supervisor(config, launcher, self)
        self._target = self._supervisor.target
        self._drafter = self._supervisor.drafter
        self._ledger = Ledger(config.max_running)
        self._calls: dict[str, _Call] = {}  # By request id.
        self._reserved_places = 0
        self._will_submit = False
        self._draining = False
        self._given_up: str | None = None  # Why, once the engine will never serve again.
        self._metrics = Metrics()
        self._publisher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once the models work, or raise `StartupError`."""
        await self._supervisor.start()
        self._publisher = asyncio.create_task(self._publish_metrics())

    async def drain(self, seconds: float) -> None:
        """Refuse new requests from now on, and wait up to `seconds` for the open ones to end."""
        self._draining = True
        deadline = asyncio.get_running_loop().time() + seconds
        while (self._calls or self._reserved_places) and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        """Fail what is still open, and end the actors."""
        self.on_giving_up("the server has stopped")
        if self._publisher:
            self._publisher.cancel()  # Or stopping the actors would count as restarts.
        await self._supervisor.close()

    @property
    def info(self) -> TargetInfo:
        return self._supervisor.info

    @property
    def serving(self) -> bool:
        """Whether calls should be sent here. During a restart of the target they are taken, but have to wait."""
        return self._target.up and not self._draining

    def check_health(self) -> None:
        """Raise if the engine will never serve again. A target that is being restarted is no reason."""
        if self._given_up:
            raise UnavailableError(self._given_up)

    def check_room(self, count: int) -> None:
        """Raise if that many more requests would be refused now."""
        if self._given_up or self._draining:
            self._metrics.refuse("unavailable")
            raise UnavailableError(self._given_up or "the server is stopping")
        try:
            self._shares.check_room(CALLER.get(), count)
        except OverloadedError as error:
            self._metrics.refuse("rate_limited" if isinstance(error, RateLimitError) else "overloaded")
            raise

    @contextmanager
    def reserve(self, places: int) -> Iterator[Reservation]:
        """Keep that many places until they are used or the block ends. A drain waits for them too."""
        self.check_room(places)
        reservation = Reservation(places, CALLER.get())
        self._shares.reserve(reservation.tenant, places)
        self._reserved_places += places
        try:
            yield reservation
        finally:
            self._release(reservation)

    def load(self) -> Load:
        target, drafter = self._target, self._drafter
        running = min(target.report.running, len(self._ledger))  # The report may be half a second old.
        queued = len(self._ledger) - running + self._shares.waiting  # The target would count 0 while it restarts.
        return Load(
            running=running,
            queued=queued,
            open_requests=len(self._calls),
            target_pages_used=target.report.pages_used,
            target_pages=self.info.pages,
            drafter_pages_used=drafter.report.pages_used,
            target_restarts=target.incarnation,
            drafter_restarts=drafter.incarnation,
            drafter_ready=drafter.up,
        )

    async def timeline(self) -> dict[str, Any]:
        """The recent steps of both actors, in the trace format that Perfetto opens."""
        events: list[dict[str, Any]] = []
        children: list[Child[Any]] = [self._target, self._drafter]
        for track, child in enumerate(children, 1):
            where = {"pid": track, "tid": track}
            events.append({"ph": "M", "name": "process_name", "args": {"name": child.role}, **where})
            for name, start, seconds, rows in await child.spans():
                when = {"ts": start * 1e6, "dur": seconds * 1e6}
                events.append({"ph": "X", "name": name, "args": {"rows": rows}, **when, **where})
        return {"traceEvents": events}

    async def generate(
        self, requests: Sequence[Request], reservation: Reservation | None = None
    ) -> AsyncGenerator[Delta, None]:
        """The deltas of all `requests`, interleaved. Closing it cancels what is left.

        They take over the places of `reservation`. With an empty one they run in places that the caller keeps.
        """
        in_reserved_places = reservation is not None and reservation.places == 0
        if reservation:
            self.check_health()
            self._release(reservation)
        else:
            self.check_room(len(requests))
        call = _Call({request.id for request in requests})
        try:
            self._shares.add(requests, CALLER.get(), in_reserved_places)
            for request in requests:
                self._calls[request.id] = call
                self._metrics.open(request)
            self._submit()
            while call.unfinished:
                await call.changed.wait()
                call.changed.clear()
                for delta in call.outbox.take():
                    if delta.request_id not in call.unfinished:
                        continue  # The caller has completed it at a stop string.
                    if delta.tokens or delta.finish:
                        yield delta
                    # If those tokens held a stop string, what went wrong after them is no part of the reply.
                    if delta.error is not None and delta.request_id in call.unfinished:
                        self._end(delta.request_id, Outcome.FAILED)
                        kind = InvalidRequestError if isinstance(delta.error, Refusal) else GenerationError
                        raise kind(delta.error)
                    if delta.finish:
                        self.complete(delta.request_id)
                if call.unfinished and not call.outbox:
                    self.check_health()
        finally:
            for request in requests:
                self._end(request.id, Outcome.FAILED if self._given_up else Outcome.CANCELLED)

    def complete(self, request_id: str) -> None:
        """End a request whose text is complete, as at a stop string."""
        self._end(request_id, Outcome.COMPLETED)

    # What the supervisor reports.

    def on_deltas(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if for_caller := self._ledger.absorb(delta):
                self._deliver(for_caller)
            elif not delta.last:  # Its cancellation may have overtaken its submission, and is sent again.
                self._target.remote.cancel(delta.request_id)
        self._submit()  # A trial may have ended, or a place have come free.

    def on_target_lost(self) -> None:
        for delta in self._ledger.lose_target():
            self._deliver(delta)

    def on_target_back(self) -> None:
        self._submit()

    def on_giving_up(self, reason: str) -> None:
        self._given_up = self._given_up or reason
        for call in self._calls.values():
            call.changed.set()

    def _release(self, reservation: Reservation) -> None:
        self._reserved_places -= reservation.places
        self._shares.reserve(reservation.tenant, -reservation.places)
        reservation.places = 0

    def _end(self, request_id: str, outcome: Outcome) -> None:
        """Forget a request, and cancel it at the target if it is still there. A second call does nothing."""
        self._metrics.close(request_id, outcome)
        if call := self._calls.pop(request_id, None):
            call.unfinished.discard(request_id)
            call.changed.set()
        self._shares.remove(request_id)
        at_target = self._ledger.close(request_id)
        if at_target and self._target.up:
            # In the context of a call that is being cancelled, Ray could cancel this message too.
            contextvars.Context().run(self._target.remote.cancel, request_id)
        self._submit()  # Others may have waited for its trial or its place.

    def _deliver(self, delta: Delta) -> None:
        self._metrics.absorb(delta)
        self._shares.charge(delta.request_id, len(delta.tokens))
        if delta.last:
            self._shares.remove(delta.request_id)
        call = self._calls[delta.request_id]
        call.outbox.add([delta])
        call.changed.set()

    def _submit(self) -> None:
        """Send the target what it lacks, after this turn of the event loop: all that the turn brings takes one call."""
        if not self._will_submit:
            self._will_submit = True
            # In one call's context, Ray would cancel the submission together with that call.
            asyncio.get_running_loop().call_soon(self._submit_now, context=contextvars.Context())

    def _submit_now(self) -> None:
        self._will_submit = False
        for request in self._shares.take_turns():
            self._ledger.open(request)
        if self._target.up and (submissions := self._ledger.submissions()):
            self._target.remote.submit(submissions)

    async def _publish_metrics(self) -> None:
        drafter = self._drafter if self._supervisor.has_drafter else None
        while True:
            load = self.load()
            self._metrics.publish(self._target, drafter, load.target_pages, load.running, load.queued)
            await asyncio.sleep(PUBLISH_SECONDS)
