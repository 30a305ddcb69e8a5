"""Threads that share a pass without barriers.

Every thread runs the whole pass, a fixed sequence of phases. Tasks are numbered across all phases and handed out
by one counter; a second counts the finished ones, and a task is claimed once everything before its phase is
finished. So a thread that the system holds up, because the other model is using its core, just takes fewer tasks.
"""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from foredraft.models.jit import kernel

CLAIMED, FINISHED = 0, 16  # Places in `Member.shared`, on cache lines of their own.
PHASE_START, WORKING = 0, 1  # Places in `Member.own`.
SPINS = 100_000  # About 50 µs. After that the thread that is awaited has probably lost its core, and needs this one.

_sleep_microseconds = types.ExternalFunction("usleep", types.int32(types.uint32))


class Member(NamedTuple):
    rank: int
    threads: int
    shared: np.ndarray
    own: np.ndarray


def _counter(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def _increment(_typing: Any, counters: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _counter(context, builder, signature, arguments)
        return builder.atomic_rmw("add", pointer, context.get_constant(types.int64, 1), "acq_rel")

    return types.int64(counters, types.int64), generate


@intrinsic
def _advance_from(_typing: Any, counters: Any, place: Any, expected: Any) -> Any:
    """Add one, unless another thread has got there first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _counter(context, builder, signature, arguments)
        following = builder.add(arguments[2], context.get_constant(types.int64, 1))
        return builder.extract_value(builder.cmpxchg(pointer, arguments[2], following, "monotonic"), 1)

    return types.boolean(counters, types.int64, types.int64), generate


@intrinsic
def _read(_typing: Any, counters: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _counter(context, builder, signature, arguments)
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(counters, types.int64), generate


@kernel
def await_earlier_phases(member: Member) -> None:
    spins = 0
    while _read(member.shared, FINISHED) < member.own[PHASE_START]:
        spins += 1
        if spins > SPINS:
            _sleep_microseconds(20)


@kernel
def _next_task(member: Member, count: int) -> int:
    """This thread's next task among the `count` of the current phase, or -1, which moves it on to the next phase."""
    own = member.own
    if own[WORKING]:
        _increment(member.shared, FINISHED)
    else:
        await_earlier_phases(member)
    while True:
        claimed = _read(member.shared, CLAIMED)
        own[WORKING] = claimed < own[PHASE_START] + count
        if not own[WORKING]:
            own[PHASE_START] += count
            return -1
        if _advance_from(member.shared, CLAIMED, claimed):
            return claimed - own[PHASE_START]


class _Share(types.SimpleIteratorType):
    def __init__(self, member: Any) -> None:
        self.member = member
        super().__init__(f"share({member})", types.int64)


@register_model(_Share)
class _ShareModel(models.StructModel):
    def __init__(self, manager: Any, kind: _Share) -> None:
        super().__init__(manager, kind, [("member", kind.member), ("count", types.int64)])


@lower_builtin("iternext", _Share)
@iternext_impl(RefType.UNTRACKED)
def _iterate(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    call = types.int64(signature.args[0].member, types.int64)
    _next_task.compile(call.args)
    function = context.get_function(types.Dispatcher(_next_task), call)
    task = function(builder, [builder.extract_value(arguments[0], field) for field in (0, 1)])
    result.set_valid(builder.icmp_signed(">=", task, task.type(0)))
    result.yield_(task)


@intrinsic
def share(_typing: Any, member: Any, count: Any) -> Any:
    """`for task in share(member, count)` is one phase: the threads divide `range(count)` among them. Never break."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, arguments)

    return _Share(member)(member, types.int64), generate


class Team:
    """The calling thread and `threads - 1` helpers, which sleep between passes."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(threads - 1)]
        for inbox in self._inboxes:
            threading.Thread(target=_help, args=(inbox,), name="kernels", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, function: Callable[..., None], *arguments: Any, alone: bool = False) -> None:
        # Fresh counters: a helper that wakes after its pass has ended finds no task left, and touches nothing.
        shared, threads = np.zeros(32, np.int64), 1 if alone else self.threads
        members = [Member(rank, threads, shared, np.zeros(16, np.int64)) for rank in range(threads)]
        for inbox, member in zip(self._inboxes, members[1:], strict=False):
            inbox.put((function, member, *arguments))
        function(members[0], *arguments)
        await_earlier_phases(members[0])


def _help(inbox: SimpleQueue[Any]) -> None:
    while job := inbox.get():
        job[0](*job[1:])
        del job  # It holds the weights.
