"""Threads that share a pass without barriers.

Every thread runs the whole pass, a fixed sequence of phases. Tasks are numbered across all phases and handed out
by one counter; a second counts the finished ones, and a task starts once everything before its phase is finished.
So a thread that the system holds up, because the other model is using its core, just takes fewer tasks.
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
TASK, PHASE_START, WORKING = 0, 1, 2  # Places in `Member.own`.
SPINS = 100_000  # About 50 µs. After that the thread that is awaited has probably lost its core, and needs this one.

_sleep_microseconds = types.ExternalFunction("usleep", types.int32(types.uint32))


class Member(NamedTuple):
    rank: int
    threads: int
    shared: np.ndarray
    own: np.ndarray


@intrinsic
def _increment(_typing: Any, counters: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.gep(context.make_array(counters)(context, builder, arguments[0]).data, [arguments[1]])
        return builder.atomic_rmw("add", pointer, context.get_constant(types.int64, 1), "acq_rel")

    return types.int64(counters, types.int64), generate


@intrinsic
def _read(_typing: Any, counters: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.gep(context.make_array(counters)(context, builder, arguments[0]).data, [arguments[1]])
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
    if own[WORKING] or own[TASK] < 0:
        own[TASK] = _increment(member.shared, CLAIMED)
    task = own[TASK] - own[PHASE_START]
    own[WORKING] = task < count
    if task >= count:
        own[PHASE_START] += count
        return -1
    await_earlier_phases(member)
    return task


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
def _advance(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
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

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        # Fresh counters: a helper that wakes after its pass has ended finds no task left, and touches nothing.
        shared = np.zeros(32, np.int64)
        members = [Member(rank, self.threads, shared, np.zeros(16, np.int64)) for rank in range(self.threads)]
        for member in members:
            member.own[TASK] = -1
        for inbox, member in zip(self._inboxes, members[1:], strict=True):
            inbox.put((function, member, *arguments))
        function(members[0], *arguments)
        await_earlier_phases(members[0])


def _help(inbox: SimpleQueue[Any]) -> None:
    while job := inbox.get():
        job[0](*job[1:])
        del job  # It holds the weights.
