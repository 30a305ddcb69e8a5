"""Requests on their way from Ray's threads to the target's loop."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from foredraft.actors.compiler import GrammarCompiler
from foredraft.decoding.request import Request, Submission
from foredraft.models.sampling.sampler import Sampler

if TYPE_CHECKING:  # `make test-gpu` does without llguidance.
    from foredraft.text.grammars.matchers import AnyMatcher

# Ray's threads run calls in any order, so a cancellation can overtake its submission, but never by this long. If it
# did, the engine would repeat it at the request's first token.
REMEMBER_SECONDS = 60


class Arrivals:
    """Makes each submission's sampler outside the loop, and keeps the two until the loop takes them.

    Any thread may use it. A request that is cancelled here, or before it came, costs no more work.
    """

    def __init__(
        self,
        compiler: GrammarCompiler,
        on_ready: Callable[[], None],
        on_failure: Callable[[Request, BaseException], None],
    ) -> None:
        self._compiler = compiler
        self._on_ready = on_ready
        self._on_failure = on_failure
        self._lock = threading.Lock()
        # All three are by request id, and the last two have the oldest first.
        self._preparing: dict[str, Request] = {}
        self._ready: OrderedDict[str, tuple[Submission, Sampler]] = OrderedDict()
        self._cancelled_at: OrderedDict[str, float] = OrderedDict()  # Only of requests that were not here.

    def add(self, submission: Submission) -> None:
        """Prepare it: at once, or when its grammar has been compiled."""
        request = submission.request
        with self._lock:
            if request.id in self._cancelled_at:
                return
            self._preparing[request.id] = request
            compilation = self._compiler.want(request.grammar, request.id) if request.grammar else None
        if compilation:
            compilation.add_done_callback(partial(self._prepare, submission))
        else:
            self._prepare(submission, None)

    def cancel(self, request_id: str) -> None:
        """Drop the request if it is here, and else if it comes."""
        with self._lock:
            preparing, ready = self._preparing.pop(request_id, None), self._ready.pop(request_id, None)
            if not preparing and not ready:
                self._remember(request_id)
        if preparing and preparing.grammar:
            self._compiler.release(preparing.grammar, request_id)

    def take(self, limit: int) -> list[tuple[Submission, Sampler]]:
        """Hand over up to `limit` of the requests that are ready, the oldest first."""
        with self._lock:
            return [self._ready.popitem(last=False)[1] for _ in range(min(limit, len(self._ready)))]

    def _prepare(self, submission: Submission, compilation: Future["AnyMatcher"] | None) -> None:
        request = submission.request
        if request.id not in self._preparing:
            return
        if request.grammar:
            self._compiler.release(request.grammar, request.id)
        try:
            sampler = Sampler(request, compilation.result().fresh() if compilation else None)
            if submission.output:  # Following a grammar through a long output is too slow for the loop.
                sampler.catch_up(request.prompt + submission.output)
        except BaseException as error:  # In the pool it would vanish. A panic in llguidance is no `Exception`.
            with self._lock:
                self._preparing.pop(request.id, None)
            self._on_failure(request, error)
            return
        with self._lock:
            if self._preparing.pop(request.id, None):
                self._ready[request.id] = submission, sampler
        self._on_ready()

    def _remember(self, request_id: str) -> None:
        now = time.monotonic()
        self._cancelled_at.setdefault(request_id, now)
        while self._cancelled_at and next(iter(self._cancelled_at.values())) < now - REMEMBER_SECONDS:
            self._cancelled_at.popitem(last=False)
