"""Compiling grammars beside an actor's loop."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foredraft.text.grammars.matchers import AnyMatcher, Grammars

THREADS = 4


class GrammarCompiler:
    """Compiles a grammar once for all the requests that wait for it, and not at all if they leave before its turn.

    Any thread may use it.
    """

    def __init__(self, compile: Callable[[str], "AnyMatcher"]) -> None:
        self._compile = compile
        self._pool = ThreadPoolExecutor(THREADS, "grammar")
        self._lock = threading.Lock()
        self._jobs: dict[str, tuple[Future[AnyMatcher], set[Hashable]]] = {}  # By grammar, with who waits for it.

    def want(self, grammar: str, waiter: Hashable) -> Future["AnyMatcher"]:
        """The compilation, which is kept until all its waiters are released. Each must take a `fresh` matcher."""
        with self._lock:
            if grammar not in self._jobs:
                self._jobs[grammar] = self._pool.submit(self._compile, grammar), set()
            compilation, waiters = self._jobs[grammar]
            waiters.add(waiter)
            return compilation

    def release(self, grammar: str, waiter: Hashable) -> None:
        """Note that the waiter has its matcher, or has left. A second call does nothing."""
        with self._lock:
            if grammar not in self._jobs:
                return
            compilation, waiters = self._jobs[grammar]
            waiters.discard(waiter)
            if waiters:
                return
            del self._jobs[grammar]
        compilation.cancel()  # It runs the callbacks, so not under the lock.


def compiler_for(model_name: str, vocab_size: int) -> GrammarCompiler:
    """A model's compiler. It imports llguidance at its first grammar, so the loops also run where that is missing."""
    lock = threading.Lock()
    grammars: Grammars | None = None

    def compile(grammar: str) -> "AnyMatcher":
        nonlocal grammars
        from foredraft.text.grammars.matchers import Grammars

        with lock:
            grammars = grammars or Grammars(model_name, vocab_size)
        return grammars.matcher(grammar)

    return GrammarCompiler(compile)
