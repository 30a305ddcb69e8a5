"""Grammars are compiled beside the loop: once for a call, and not at all for one that has left."""

import threading
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from foredraft.actors.arrivals import Arrivals
from foredraft.actors.compiler import THREADS, GrammarCompiler
from foredraft.decoding.request import Request, Submission


class Rig:
    """Nothing compiles until `finish`."""

    def __init__(self):
        self.compiled, self.failures = [], {}
        self._may_compile, self._news = threading.Event(), SimpleQueue()
        self.arrivals = Arrivals(GrammarCompiler(self._compile), lambda: self._news.put(None), self._fail)

    def add(self, request_id, grammar=None):
        self.arrivals.add(Submission(Request(request_id, (1,), 5, grammar=grammar), ()))

    def finish(self, count):
        """The ids of those that are ready, once `count` requests have been prepared or have failed."""
        self._may_compile.set()
        for _ in range(count):
            self._news.get(timeout=30)
        return sorted(submission.request.id for submission, _ in self.arrivals.take(999))

    def _compile(self, grammar):
        self._may_compile.wait(30)
        self.compiled.append(grammar)
        if grammar == "panic":
            raise BaseException("llguidance panicked")
        return SimpleNamespace(fresh=object)

    def _fail(self, request, error):
        self.failures[request.id] = str(error)
        self._news.put(None)


@pytest.fixture
def rig():
    return Rig()


def test_the_choices_of_a_call_share_one_compilation_even_if_one_leaves(rig):
    for choice in "abc":
        rig.add(choice, "one grammar")
    rig.arrivals.cancel("a")
    assert rig.finish(2) == ["b", "c"]
    assert rig.compiled == ["one grammar"]


def test_a_grammar_is_not_compiled_for_a_request_that_left_the_queue(rig):
    for number in range(THREADS):
        rig.add(str(number), f"grammar {number}")
    rig.add("gone", "unwanted")
    rig.add("last", "wanted")
    rig.arrivals.cancel("gone")
    assert "gone" not in rig.finish(THREADS + 1)
    assert "wanted" in rig.compiled and "unwanted" not in rig.compiled


def test_a_request_that_is_ready_can_still_be_cancelled(rig):
    rig.add("a")
    rig.add("b")
    rig.arrivals.cancel("a")
    assert rig.finish(2) == ["b"]


def test_a_panic_fails_that_request_alone(rig):
    rig.add("bad", "panic")
    rig.add("good", "fine")
    assert rig.finish(2) == ["good"]
    assert rig.failures == {"bad": "llguidance panicked"}
