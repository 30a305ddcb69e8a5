"""The short causal convolution. Its state is [taps - 1, width], the oldest input first."""

from typing import NamedTuple

import numpy as np

from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.activations import PackedActivation, activate
from foredraft.models.backends.cpu.records import Floats, floats
from foredraft.models.backends.cpu.states import (
    CONV_COLUMNS,
    FIRST_REPLAYED,
    NONE,
    REPLAYED,
    ROW,
    ROWS,
    SAVED_STEPS,
    SOURCE,
    TARGET,
    Walks,
)
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.jit import inlined, kernel


class PackedConv(NamedTuple):
    """A `Conv` as a record."""

    taps: int
    width: int
    slot_offset: int  # At which float of a slot its state begins,
    entry_offset: int  # and of an entry its input.
    weight: Floats
    bias: Floats
    activation: PackedActivation


@inlined
def _input(c: PackedConv, w: Walks, walk: np.ndarray, x: np.ndarray, step: int) -> np.ndarray:
    """The input of one of a walk's steps. Those before the first are in its source. Zeros are an empty row."""
    if step >= walk[REPLAYED]:
        row = x[walk[ROW] + step - walk[REPLAYED]]
    elif step >= 0:
        row = w.log[w.replayed[walk[FIRST_REPLAYED] + step], c.entry_offset :]
    elif walk[SOURCE] != NONE:
        row = w.slots[walk[SOURCE], c.slot_offset + (c.taps - 1 + step) * c.width :]
    else:
        row = x[0, :0]
    return row


@kernel
def _walk(
    c: PackedConv, w: Walks, walk: np.ndarray, start: int, mixed: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """One segment's columns from `start` on. `mixed` is room for them: in place, the activation is not vectorised."""
    end = start + mixed.size
    for row in range(walk[ROWS]):
        mixed[:] = 0
        for tap in range(c.taps):
            values = _input(c, w, walk, x, walk[REPLAYED] + row + tap + 1 - c.taps)[start:end]
            weights = floats(c.weight)[tap * c.width + start :]
            for i in range(values.size):
                mixed[i] += weights[i] * values[i]
        rowwise.add(mixed, floats(c.bias)[start:end])
        activate(c.activation, out[walk[ROW] + row, start:end], mixed, mixed[:0])
    if walk[TARGET] != NONE:
        for tap in range(c.taps - 1):  # Oldest first, so that in place nothing is overwritten before it has moved.
            kept = w.slots[walk[TARGET], c.slot_offset + tap * c.width :][start:end]
            values = _input(c, w, walk, x, walk[SAVED_STEPS] + tap + 1 - c.taps)[start:end]
            rowwise.copy(kept, values)
            kept[values.size :] = 0


@kernel
def convolve(member: Member, c: PackedConv, w: Walks, x: np.ndarray, out: np.ndarray) -> None:
    for row in share(member, len(x)):
        if w.logged[row] != NONE:
            rowwise.copy(w.log[w.logged[row], c.entry_offset :], x[row, : c.width])
    parts = -(-c.width // CONV_COLUMNS)
    for first, end in ((0, w.saving), (w.saving, len(w.table))):
        for task in share(member, (end - first) * parts):
            start = task % parts * CONV_COLUMNS
            mixed = w.scratch[member.rank, : min(CONV_COLUMNS, c.width - start)]
            _walk(c, w, w.table[first + task // parts], start, mixed, x, out)
