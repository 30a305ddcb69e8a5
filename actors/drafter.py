"""The drafter's loop: plan, launch, tell the target, guess, record."""

import gc
import logging
import time
from functools import partial
from math import inf
from socket import socket

from foredraft.actors.compiler import compiler_for
from foredraft.actors.dialing import listen
from foredraft.actors.loop import Loop, Span
from foredraft.actors.reports import DrafterInfo, Report
from foredraft.decoding.drafter.planner import Step
from foredraft.decoding.protocol import Sync
from foredraft.decoding.request import Request
from foredraft.models.drafters.kinds import open_drafter
from foredraft.models.drafters.source import Setting
from foredraft.models.sampling.sampler import Sampler, warm_up


class Drafter:
    """The drafter actor. Ray's threads call it in any order, and only pass messages to and from the loop."""

    def __init__(self, incarnation: int) -> None:
        self._incarnation = incarnation
        self._loop = Loop(self._step)
        self._target_incarnation = -1
        self._last: Step | None = None
        self._wanted_grammars: dict[str, str] = {}  # By the ids of the requests that the last `Sync` introduced.

    def load(self, name: str | None, device: str, threads: int, target: str) -> int:
        """Load the model, and return the bytes of a page of its cache. With no name, only hints are drafted."""
        self._source = open_drafter(name, target, device, threads)
        warm_up()
        return self._source.page_bytes

    def start(
        self, target_name: str, vocab_size: int, pages_of_target: int, shares_device: bool, host: str
    ) -> DrafterInfo:
        """Make the cache, start the loop, and listen for a target at `host`."""
        self._shares_device = shares_device
        self._compiler = compiler_for(target_name, vocab_size)
        self._planner = self._source.start(Setting(vocab_size, pages_of_target, self._sampler, self._incarnation))
        self._planner.on_failure = _warn
        gc.freeze()  # Else each full collection walks all of torch and transformers, and stalls a step.
        self._loop.start()
        door = listen(host, lambda *call: self._loop.post(partial(self._attach, *call)))
        return DrafterInfo(self._planner.context_length, door)

    def poll(self, timeout: float) -> Report:
        time.sleep(timeout)
        loop, planner = self._loop, self._planner
        return Report(loop.stuck_seconds, planner.pool.used, len(planner.trees), busy_seconds=loop.busy_seconds)

    def spans(self) -> list[Span]:
        return list(self._loop.spans)

    def _attach(self, connection: socket, target_incarnation: int) -> None:
        """Take a target's call, unless that target has been replaced."""
        if target_incarnation >= self._target_incarnation:
            self._target_incarnation = target_incarnation
            self._loop.link.attach(connection)
        else:
            connection.close()

    def _step(self) -> float:
        planner, now = self._planner, time.monotonic()
        if sync := self._loop.link.receive():
            planner.receive(sync)
            self._release_grammars(sync)
        step = planner.plan()
        if step is None:
            self._meanwhile(step)
            return inf
        rows = sum(len(expansion.segment.tokens) for expansion in step.expansions)
        with self._loop.span("draft" if step.awaited else "run ahead", rows):
            background = self._shares_device and not step.awaited
            results = self._source.propose(step, background, meanwhile=partial(self._meanwhile, step))
        planner.record(step, results)
        planner.observe_step(step, time.monotonic() - now)
        return now

    def _meanwhile(self, step: Step | None) -> None:
        """What can wait until a device has begun on `step`."""
        if drafts := self._planner.report(step, self._last):
            self._loop.link.send(drafts)
        self._last = step
        if step:
            self._planner.anticipate(step)

    def _sampler(self, request: Request) -> Sampler | None:
        """The request's sampler, or None while its grammar is being compiled."""
        if not request.grammar:
            return Sampler(request)
        compilation = self._compiler.want(request.grammar, request.id)
        self._wanted_grammars[request.id] = request.grammar
        if not compilation.done():
            return None
        if error := compilation.exception():  # A panic in llguidance is no `Exception`.
            raise RuntimeError("its grammar did not compile") from error
        return Sampler(request, compilation.result().fresh())

    def _release_grammars(self, sync: Sync) -> None:
        """Stop compiling for the requests that the target no longer introduces: they are acknowledged, or over."""
        introduced = {update.request.id for update in sync.updates.values() if update.request}
        for request_id in self._wanted_grammars.keys() - introduced:
            self._compiler.release(self._wanted_grammars.pop(request_id), request_id)


def _warn(request: Request, error: Exception) -> None:
    """Log the kind of error alone, because its message may quote the request."""
    kind = type(error.__cause__ or error).__name__
    logging.getLogger(__name__).warning("request %s goes undrafted: the drafter raised %s", request.id, kind)
