"""Requests in, tokens out, whatever happens to the actors in between. It lives on the replica's event loop."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from foredraft.actors.reports import TargetInfo
from foredraft.cluster.config import NO_DRAFTER, Config
from foredraft.cluster.engine.child import Child
from foredraft.cluster.engine.ledger import Ledger
from foredraft.cluster.engine.supervisor import Supervisor
from foredraft.cluster.telemetry.metrics import PUBLISH_SECONDS, Metrics
from foredraft.cluster.telemetry.request_log import Outcome
from foredraft.decoding.errors import GenerationError, OverloadedError, UnavailableError
from foredraft.decoding.output import Delta, Outbox
from foredraft.decoding.request import Request


@dataclass(frozen=True)
class Load:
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
    unfinished: set[str]  # Requests whose last delta has not been yielded.
    outbox: Outbox = field(default_factory=Outbox)
    news: asyncio.Event = field(default_factory=asyncio.Event)


class Engine:
    def __init__(self, config: Config) -> None:
        self._capacity = config.capacity
        self._supervisor = Supervisor(config, self)
        self._target = self._supervisor.target
        self._drafter = None if config.drafter == NO_DRAFTER else self._supervisor.drafter
        self._ledger = Ledger(config.max_running)
        self._calls: dict[str, _Call] = {}  # By request id.
        self._draining = False
        self._given_up: str | None = None
        self._metrics = Metrics()
        self._publisher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._supervisor.start()
        self._publisher = asyncio.create_task(self._publish_metrics())

    async def drain(self, seconds: float) -> None:
        self._draining = True
        deadline = asyncio.get_running_loop().time() + seconds
        while self._calls and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        self.on_giving_up("the server has stopped")
        if self._publisher:
            self._publisher.cancel()  # Or stopping the actors would count as restarts.
        await self._supervisor.close()

    @property
    def info(self) -> TargetInfo:
        return self._supervisor.info

    @property
    def serving(self) -> bool:
        return self._target.up and not self._draining

    def check(self) -> None:
        if self._given_up:
            raise UnavailableError(self._given_up)

    def check_room(self, count: int) -> None:
        if self._given_up or self._draining:
            self._metrics.refuse("unavailable")
            raise UnavailableError(self._given_up or "the server is stopping")
        if len(self._ledger) + count > self._capacity:
            self._metrics.refuse("overloaded")
            raise OverloadedError(f"the queue is full: max_running and max_queued allow {self._capacity} requests")

    def load(self) -> Load:
        target, drafter = self._target, self._supervisor.drafter
        running = min(target.report.running, len(self._ledger))
        return Load(
            running=running,
            queued=len(self._ledger) - running,  # The target's own count would be 0 while it restarts.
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
        children: list[Child[Any]] = [self._target, self._supervisor.drafter]
        for track, child in enumerate(children, 1):
            where = {"pid": track, "tid": track}
            events.append({"ph": "M", "name": "process_name", "args": {"name": child.role}, **where})
            for name, start, seconds, rows in await child.spans():
                when = {"ts": start * 1e6, "dur": seconds * 1e6}
                events.append({"ph": "X", "name": name, "args": {"rows": rows}, **when, **where})
        return {"traceEvents": events}

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[Delta, None]:
        """The deltas of all `requests`, interleaved. Closing it cancels what is left."""
        self.check_room(len(requests))
        call = _Call({request.id for request in requests})
        try:
            for request in requests:
                self._calls[request.id] = call
                self._ledger.open(request)
                self._metrics.open(request)
            self._submit()
            while call.unfinished:
                await call.news.wait()
                call.news.clear()
                for delta in call.outbox.take():
                    if delta.request_id not in call.unfinished:
                        continue
                    if delta.tokens or delta.finish:
                        yield delta
                    # If those tokens held a stop string, what went wrong after them is no part of the reply.
                    if delta.error is not None and delta.request_id in call.unfinished:
                        self._end(delta.request_id, Outcome.FAILED)
                        raise GenerationError(delta.error)
                    if delta.finish:
                        self.complete(delta.request_id)
                if call.unfinished and not call.outbox:
                    self.check()
        finally:
            for request in requests:
                self._end(request.id, Outcome.FAILED if self._given_up else Outcome.CANCELLED)

    def complete(self, request_id: str) -> None:
        """Ends a request whose text is complete, as at a stop string."""
        self._end(request_id, Outcome.COMPLETED)

    def on_deltas(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if seen := self._ledger.absorb(delta):
                self._deliver(seen)
            elif not delta.last:  # Its cancellation overtook its submission.
                self._target.remote.cancel(delta.request_id)
        self._submit()

    def on_target_lost(self) -> None:
        for delta in self._ledger.lose_target():
            self._deliver(delta)

    def on_target_back(self) -> None:
        self._submit()

    def on_giving_up(self, reason: str) -> None:
        self._given_up = self._given_up or reason
        for call in self._calls.values():
            call.news.set()

    def _end(self, request_id: str, outcome: Outcome) -> None:
        self._metrics.close(request_id, outcome)
        if call := self._calls.pop(request_id, None):
            call.unfinished.discard(request_id)
            call.news.set()
        if self._ledger.close(request_id) and self._target.up:
            self._target.remote.cancel(request_id)
            self._submit()  # It may have been on trial, with others waiting.

    def _deliver(self, delta: Delta) -> None:
        self._metrics.absorb(delta)
        call = self._calls[delta.request_id]
        call.outbox.add([delta])
        call.news.set()

    def _submit(self) -> None:
        if self._target.up and (submissions := self._ledger.submissions()):
            self._target.remote.submit(submissions)

    async def _publish_metrics(self) -> None:
        while True:
            load = self.load()
            self._metrics.publish(self._target, self._drafter, load.target_pages, load.running, load.queued)
            await asyncio.sleep(PUBLISH_SECONDS)
