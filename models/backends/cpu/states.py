"""The memory of a model's recurrent layers, and the way from segments to places in it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from foredraft.decoding.batch import ONE_STATE, Segment, StateSizes
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.packing import allocate, padded
from foredraft.models.program.operations import Recurrent, Scan
from foredraft.models.program.program import Program

BLOCK = 2 * LANES  # A scan's state is kept as [value heads, blocks, key size, BLOCK columns], padded with zeros.
CONV_COLUMNS = 512  # Of one task.
NONE = -1
ROW, ROWS, SOURCE, TARGET, SAVED_STEPS, FIRST_REPLAYED, REPLAYED = range(7)  # Columns of `Walks.table`.


class Walks(NamedTuple):
    """Each segment's way through the recurrent operations of a pass, and their memory."""

    # int64 [segments, 7]: its rows; its slots or NONE; after how many steps it saves; its place in `replayed`.
    table: np.ndarray
    saving: int  # How many of them save. Those come first, and are over before the others begin.
    replayed: np.ndarray  # int64: entries of the log.
    logged: np.ndarray  # int64 [rows]: each one's entry, or NONE.
    slots: np.ndarray  # float32 [slots, the floats of all planes]
    log: np.ndarray  # float32 [entries, the same]
    scratch: np.ndarray  # float32 [threads, one block of a state and a row of results, or a convolution's columns]


def floats_of(op: Recurrent) -> StateSizes:
    """As `op.floats`, with the padding that these kernels need."""
    if isinstance(op, Scan):
        padding = op.heads.values * (-op.heads.value_size % BLOCK)
        return StateSizes(op.floats.slots + padding * op.heads.key_size, op.floats.entries + padding)
    return op.floats


class States:
    def __init__(self, program: Program, threads: int) -> None:
        operations = [op for op in program.operations if isinstance(op, Recurrent)]
        *self.slot_offsets, slot_floats = accumulate((padded(floats_of(op).slots) for op in operations), initial=0)
        *self.entry_offsets, entry_floats = accumulate((padded(floats_of(op).entries) for op in operations), initial=0)
        self.bytes = StateSizes(4 * slot_floats, 4 * entry_floats)
        key_size = max((op.heads.key_size for op in operations if isinstance(op, Scan)), default=0)
        self._scratch = allocate((threads, max((key_size + 1) * BLOCK, CONV_COLUMNS)), np.float32)
        self.reserve(ONE_STATE)

    def reserve(self, sizes: StateSizes) -> None:
        self._reserved = sizes
        shapes = [(max(count, 1), max(size // 4, 1)) for count, size in zip(sizes, self.bytes, strict=True)]
        self.slots, self.log = (allocate(shape, np.float32) for shape in shapes)
        self._no_walks = self._walks([], [], [])

    def locate(self, segments: Sequence[Segment]) -> Walks:
        if not self.slot_offsets:
            return self._no_walks
        table: list[tuple[int, ...]] = []
        replayed: list[int] = []
        logged: list[int] = []
        for segment in segments:
            use, rows = segment.checked_state(self._reserved), len(segment.tokens)
            slots = (NONE if slot is None else slot for slot in (use.source, use.target))
            saved_steps = NONE if use.target is None else use.saved_length - segment.start + len(use.replay)
            table.append((len(logged), rows, *slots, saved_steps, len(replayed), len(use.replay)))
            replayed += use.replay
            logged += [*[NONE] * (rows - len(use.log)), *use.log]
        return self._walks(sorted(table, key=lambda walk: walk[TARGET] == NONE), replayed, logged)

    def _walks(self, table: list[tuple[int, ...]], replayed: list[int], logged: list[int]) -> Walks:
        saving = sum(walk[TARGET] != NONE for walk in table)
        entries = (np.array(replayed, np.int64), np.array(logged, np.int64))
        return Walks(np.array(table, np.int64).reshape(-1, 7), saving, *entries, self.slots, self.log, self._scratch)
