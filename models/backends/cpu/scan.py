"""The recurrence of Gated DeltaNet and of Mamba2.

The columns of a head's state do not depend on each other. So one block of them, which fits the first-level cache,
takes all of a segment's steps before the next block begins.

A row's *entry* is [keys | values, each head padded to whole blocks | decays | strengths].
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.activations import sigmoid, softplus
from foredraft.models.backends.cpu.records import Floats, address, floats
from foredraft.models.backends.cpu.rowwise import f32
from foredraft.models.backends.cpu.states import (
    BLOCK,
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
from foredraft.models.backends.cpu.vectors import F32, VectorBuilder
from foredraft.models.jit import inlined, kernel


class PackedScan(NamedTuple):
    """A `Scan` as a record."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    delta_rule: bool
    epsilon: float
    slot_offset: int  # At which float of a slot its state begins,
    entry_offset: int  # and of the log's entry its own.
    rates: Floats
    step_bias: Floats
    skip: Floats  # Empty in a model without it.
    least_step: float
    greatest_step: float


@intrinsic
def _step(_typing: Any, addresses: Any, key_size: Any, decay: Any, strength: Any, delta_rule: Any) -> Any:
    """One step of one block. The addresses are of the old and new state, the query, key and value, and the result."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        b = VectorBuilder(builder.block)
        old, new, query, key, value, result = cgutils.unpack_tuple(b, arguments[0])
        count, decays, strengths = arguments[1], b.splat(arguments[2], BLOCK), b.splat(arguments[3], BLOCK)
        recalled, read = (cgutils.alloca_once_value(b, decays.type(None)) for _ in range(2))

        def element(vector: ir.Value, index: ir.Value) -> ir.Value:
            return b.splat(b.read(b.at(vector, (index, 4)), F32), BLOCK)

        with b.if_then(arguments[4]), b.repeat(count) as index:
            row = b.read(b.at(old, (index, 4 * BLOCK)), F32, BLOCK)
            b.store(b.multiply_add(element(key, index), row, b.load(recalled)), recalled)
        update = b.fmul(strengths, b.fsub(b.read(b.at(value), F32, BLOCK), b.fmul(decays, b.load(recalled))))
        with b.repeat(count) as index:
            row = b.fmul(b.read(b.at(old, (index, 4 * BLOCK)), F32, BLOCK), decays)
            row = b.multiply_add(element(key, index), update, row)
            b.write(b.at(new, (index, 4 * BLOCK)), row)
            b.store(b.multiply_add(element(query, index), row, b.load(read)), read)
        b.write(b.at(result), b.load(read))
        builder.position_at_end(b.block)

    return types.void(
        types.UniTuple(types.int64, 6), types.int64, types.float32, types.float32, types.boolean
    ), generate


@inlined
def _entry_places(s: PackedScan) -> tuple[int, int, int]:
    """Where an entry's values begin, how far apart their heads are, and where its decays begin."""
    values, stride = s.key_heads * s.key_size, -(-s.value_size // BLOCK) * BLOCK
    return values, stride, values + s.value_heads * stride


@kernel
def _prepare(s: PackedScan, qkv: np.ndarray, raw: np.ndarray, entry: np.ndarray) -> None:
    """Makes one row's entry, and norms its queries in place."""
    values, stride, decays = _entry_places(s)
    if s.delta_rule:
        for head in range(2 * s.key_heads):
            gain = f32(1) / np.sqrt(f32(s.key_size)) if head < s.key_heads else f32(1)
            rowwise.divide_by_root(qkv[head * s.key_size :][: s.key_size], f32(1), s.epsilon, gain)
    rowwise.copy(entry, qkv[values : 2 * values])
    for head in range(s.value_heads):
        own = entry[values + head * stride :][:stride]
        rowwise.copy(own, qkv[2 * values + head * s.value_size :][: s.value_size])
        own[s.value_size :] = 0
        time_step = min(max(softplus(raw[head] + floats(s.step_bias)[head]), s.least_step), s.greatest_step)
        entry[decays + head] = rowwise.exp(floats(s.rates)[head] * time_step)
        entry[decays + s.value_heads + head] = sigmoid(raw[s.value_heads + head]) if s.delta_rule else time_step


@kernel
def _walk(
    s: PackedScan,
    w: Walks,
    walk: np.ndarray,
    head: int,
    column: int,
    scratch: np.ndarray,
    qkv: np.ndarray,
    entries: np.ndarray,
    out: np.ndarray,
) -> None:
    """One segment's steps, for the block of a value head that begins at `column`."""
    values, stride, decays = _entry_places(s)
    key, value = head // (s.value_heads // s.key_heads) * s.key_size, values + head * stride + column
    size, place = s.key_size * BLOCK, s.slot_offset + (head * stride + column) * s.key_size
    unsaved, result = scratch[:size], scratch[size:][:BLOCK]
    if walk[SOURCE] == NONE:
        unsaved[:] = 0
    state = unsaved if walk[SOURCE] == NONE else w.slots[walk[SOURCE], place:][:size]
    if walk[SAVED_STEPS] == 0:
        rowwise.copy(w.slots[walk[TARGET], place:], state)
    for step in range(walk[REPLAYED] + walk[ROWS]):
        is_replayed, row = step < walk[REPLAYED], walk[ROW] + max(step - walk[REPLAYED], 0)
        entry = w.log[w.replayed[walk[FIRST_REPLAYED] + step], s.entry_offset :] if is_replayed else entries[row]
        new = w.slots[walk[TARGET], place:][:size] if step + 1 == walk[SAVED_STEPS] else unsaved
        vectors = (address(qkv[row, key:]), address(entry[key:]), address(entry[value:]), address(result))
        decay, strength = entry[decays + head], entry[decays + s.value_heads + head]
        _step((address(state), address(new)) + vectors, s.key_size, decay, strength, s.delta_rule)  # noqa: RUF005
        state = new
        if not is_replayed:
            own = out[row, head * s.value_size : (head + 1) * s.value_size][column : column + BLOCK]
            skip = floats(s.skip)[head] if s.skip.length else f32(0)
            for i in range(own.size):
                own[i] = result[i] + skip * entry[value + i]


@kernel
def scan(
    member: Member, s: PackedScan, w: Walks, qkv: np.ndarray, raw: np.ndarray, entries: np.ndarray, out: np.ndarray
) -> None:
    """Takes every segment's steps. `entries` is room for the entry of each row."""
    for row in share(member, len(qkv)):
        _prepare(s, qkv[row], raw[row], entries[row])
        if w.logged[row] != NONE:
            size = _entry_places(s)[2] + 2 * s.value_heads
            rowwise.copy(w.log[w.logged[row], s.entry_offset :], entries[row, :size])
    for first, end in ((0, w.saving), (w.saving, len(w.table))):
        for task in share(member, (end - first) * s.value_heads):
            walk, head = w.table[first + task // s.value_heads], task % s.value_heads
            for column in range(0, s.value_size, BLOCK):
                _walk(s, w, walk, head, column, w.scratch[member.rank], qkv, entries, out)
