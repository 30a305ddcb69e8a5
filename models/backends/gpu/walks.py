"""What each segment does with recurrent state, as tables at fixed addresses.

A segment's *walk* is its steps: one for each entry that it replays, and then one for each of its rows. A recurrent
operation is three launches. The first writes every row's entry, also to the log. The second takes the walks that save
a state, and the third the others. `StateUse` lets no walk depend on another of its launch, so those run at once.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from foredraft.decoding.batch import MAX_REPLAYED, Segment, StateSizes
from foredraft.models.backends.gpu.layout import MAX_ROWS, upload

SAVING, LOADING = PHASES = range(2)
_WALKS_AT_ONCE = 32  # A graph's grid is fixed, and a program with nothing to do still costs its launch.
_MOST_REPLAYED = MAX_REPLAYED * MAX_ROWS  # In all segments of a pass.
_NONE = -1


class _Walk(NamedTuple):
    """As `load_walk` reads it."""

    first_row: int
    first_replayed: int  # In `Walks.replayed`.
    replays: int
    steps: int
    source: int
    target: int
    saved_steps: int  # After so many, the state goes to `target`.


_FIELDS = tl.constexpr(len(_Walk._fields))


class Walks:
    def __init__(self, device: torch.device) -> None:
        # Every table starts on a multiple of 16 bytes.
        sizes = [4, MAX_ROWS, len(_Walk._fields) * MAX_ROWS, _MOST_REPLAYED]
        self._starts = [0, *accumulate(sizes[:-1])]
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        (
            self.bounds,  # A phase has the walks from bounds[phase] to bounds[phase + 1].
            self.logged,  # Each row's entry in the log, or -1.
            self.walks,
            self.replayed,  # Entries.
        ) = self._buffer.split(sizes)

    @staticmethod
    def at_once(rows: int) -> int:
        """How many walks a grid has room for. Its programs take any more in turns."""
        return min(rows, _WALKS_AT_ONCE)

    def fill(self, segments: Sequence[Segment], reserved: StateSizes) -> None:
        """Uploads the walks of a pass, whose rows must fit a `Layout`. It checks the bounds, which no kernel does."""
        phases: tuple[list[_Walk], ...] = ([], [])
        logged: list[int] = []
        replayed: list[int] = []
        for segment in segments:
            use, rows = segment.checked_state(reserved), len(segment.tokens)
            source, target = (_NONE if slot is None else slot for slot in (use.source, use.target))
            replays = len(use.replay)
            saved_steps = 0 if use.target is None else use.saved_length - (segment.start - replays)
            walk = _Walk(len(logged), len(replayed), replays, replays + rows, source, target, saved_steps)
            phases[LOADING if use.target is None else SAVING].append(walk)
            logged += [_NONE] * (rows - len(use.log))
            logged += use.log
            replayed += use.replay
        if len(segments) > MAX_ROWS or len(replayed) > _MOST_REPLAYED:
            raise ValueError(f"{len(segments)} segments that replay {len(replayed)} entries do not fit one pass")
        _check_independent(phases[SAVING])

        logged += [_NONE] * (MAX_ROWS - len(logged))
        bounds = [0, *accumulate(map(len, phases))]
        fields = [field for phase in phases for walk in phase for field in walk]
        packed = np.zeros(self._starts[-1] + len(replayed), np.int32)
        for start, table in zip(self._starts, (bounds, logged, fields, replayed), strict=True):
            packed[start : start + len(table)] = table
        upload(self._buffer[: len(packed)], packed)


def _check_independent(saving: Sequence[_Walk]) -> None:
    """Refuses walks that would race for a slot. Only a card would show that, and only now and then."""
    targets = {walk.target for walk in saving}
    if len(targets) < len(saving) or any(walk.source in targets and walk.source != walk.target for walk in saving):
        raise ValueError("a segment saves to a slot that another one saves to, or loads in order to save")


@triton.jit
def load_walk(walks, number):
    """The fields of a `_Walk`."""
    at = walks + _FIELDS * number
    return (
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
    )


@triton.jit
def entry_of(step, exists, entries, log, replayed, first_row, replays, FLOATS: tl.constexpr):
    """Where the entry of a walk's `step` begins: in the log, or among the `entries` of this pass's rows.

    `replayed` points to the walk's own. `step` may be a tensor, and nothing is read where `exists` is false.
    """
    is_replayed = step < replays
    logged = tl.load(replayed + step, exists & is_replayed, 0).to(tl.int64)
    return tl.where(is_replayed, log + logged * FLOATS, entries + (first_row + step - replays) * FLOATS)
