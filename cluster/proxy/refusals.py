"""Turning a flood away in the proxy.

A refusal by a replica takes as much of the fronts' CPU as a served call, and on a CPU the models lose that time.
So once a caller has been refused many times in quick succession, each refusal also stands for its calls of the next
moment. The replica's queue is full then, and keeps the target busy until the next call gets through.
"""

import asyncio
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

FLOOD_REFUSALS = 32  # In a row, each within `_GAP_SECONDS` of the last.
STANDING_SECONDS = 0.1
_GAP_SECONDS = 1.0

Answer = TypeVar("Answer")


class _Streak(NamedTuple, Generic[Answer]):
    length: int
    last_at: float
    last_answer: Answer


class Refusals(Generic[Answer]):
    """The recent answers of "too many requests". A *caller* is whatever they may depend on: the key and the route."""

    def __init__(self) -> None:
        self._streaks: dict[Hashable, _Streak[Answer]] = {}  # The least recent first.

    def note(self, caller: Hashable, answer: Answer) -> None:
        """Remember that a replica has refused the caller with this answer."""
        now = asyncio.get_running_loop().time()
        while self._streaks and now - self._streaks[oldest := next(iter(self._streaks))].last_at > _GAP_SECONDS:
            del self._streaks[oldest]
        before = self._streaks.pop(caller, None)
        self._streaks[caller] = _Streak(before.length + 1 if before else 1, now, answer)

    def standing(self, caller: Hashable) -> Answer | None:
        """The answer to give the caller again, or None if its call should go to a replica."""
        now, streak = asyncio.get_running_loop().time(), self._streaks.get(caller)
        if streak and streak.length >= FLOOD_REFUSALS and now - streak.last_at < STANDING_SECONDS:
            return streak.last_answer
        return None
