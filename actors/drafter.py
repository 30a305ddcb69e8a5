"""The drafter's loop: plan, tell the target, expand, record."""

import gc
import logging
import time
from math import inf
from typing import Any

from foredraft.actors.compiler import GrammarCompiler
from foredraft.actors.loop import Link, Loop, Mailbox, Span
from foredraft.actors.reports import Report
from foredraft.decoding.drafter.planner import Step
from foredraft.decoding.protocol import Sync
from foredraft.decoding.request import Request
from foredraft.models.drafters.kinds import Setting, open_drafter
from foredraft.models.sampling.sampler import Sampler, warm_up
from foredraft.text.grammar import Grammars


class Drafter:
    """Its public methods run in Ray's threads, in any order, and only pass messages to and from the loop."""

    def __init__(self, incarnation: int) -> None:
        self._incarnation = incarnation
        self._loop = Loop(self._step)
        self._mailbox = Mailbox(self._loop)
        self._target = Link()
        self._target_incarnation = -1
        self._last: Step | None = None
        self._wanted_grammars: dict[str, str] = {}  # By the ids of the requests that the last `Sync` introduced.

    def load(self, name: str | None, device: str, threads: int, target: str) -> None:
        """With no name there is no model, and only hints are drafted."""
        self._source = open_drafter(name, target, device, threads)
        warm_up()

    def start(self, target_name: str, vocab_size: int, pages_of_target: int, shares_device: bool) -> int:
        """Returns its context length."""
        self._shares_device = shares_device
        self._compiler = GrammarCompiler(Grammars(target_name, vocab_size).matcher)
        self._planner = self._source.start(Setting(vocab_size, pages_of_target, self._sampler, self._incarnation))
        self._planner.on_failure = _warn
        gc.freeze()  # Else each full collection walks all of torch and transformers, and stalls a step.
        self._loop.start()
        return self._planner.context_length

    def connect(self, target: Any, incarnation: int) -> None:
        def switch() -> None:
            if incarnation > self._target_incarnation:
                self._target, self._target_incarnation = Link(target), incarnation

        self._loop.post(switch)

    def receive(self, sync: bytes) -> None:
        self._mailbox.put(sync)

    def poll(self, timeout: float) -> Report:
        time.sleep(timeout)
        loop, planner = self._loop, self._planner
        return Report(loop.stuck_seconds, planner.pool.used, len(planner.trees), busy_seconds=loop.busy_seconds)

    def spans(self) -> list[Span]:
        return list(self._loop.spans)

    def _step(self) -> float:
        planner, now = self._planner, time.monotonic()
        if sync := self._mailbox.take():
            planner.receive(sync)
            self._release_grammars(sync)
        step = planner.plan()
        if drafts := planner.report(step, self._last):
            self._target.send(drafts)
        self._last = step
        if step is None:
            return inf
        rows = sum(len(expansion.segment.tokens) for expansion in step.expansions)
        with self._loop.span("draft" if step.awaited else "run ahead", rows):
            results = self._source.propose(step, self._shares_device and not step.awaited)
        planner.record(step, results)
        return now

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
