"""A whole forward pass as one kernel, which loops over the tables of a lowered program.

A pass is bound by memory. Python between its layers would stall the stream of weights, and idle the other threads.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.attention import Rows, Workspace, attend, store
from foredraft.models.backends.cpu.linear import project
from foredraft.models.backends.cpu.quantized.product import project_quantized
from foredraft.models.backends.cpu.records import Floats, float_rows, floats
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.jit import inlined, kernel


class Opcode(IntEnum):
    """What a `RowOperation` does to its row of `target`."""

    COPY = 0  # `width` values of `source`, from `source_start` to `target_start`.
    GATHER = 1  # The wanted row of `source`.
    ADD = 2  # `source`, in place.
    NORM = 3  # In place, as are the next two. `scalar` is epsilon.
    SCALE = 4
    SOFT_CAP = 5  # `scalar` is the cap.
    ACTIVATE = 6  # Of `source`, which has `source_width` values. `scalar` is the slope.
    SEGMENT_CONV = 7  # Of `source`, with `source_width` values of `adjustments`. `weight` is the base.


class RowOperation(NamedTuple):
    """Work that each row does for itself. `target`, `source` and `adjustments` are numbers of buffers."""

    opcode: int
    target: int
    source: int
    width: int
    source_width: int = 0
    source_start: int = 0
    target_start: int = 0
    adjustments: int = 0
    weight: Floats = Floats()
    bias: Floats = Floats()
    scalar: float = 0.0
    curve: float = 0.0


class Kind(IntEnum):
    ROWS = 0
    LINEAR = 1
    QUANTIZED = 2
    ATTENTION = 3


class Step(NamedTuple):
    """Work that the threads share, and finish before any of them goes on."""

    kind: int
    wanted_only: bool  # Whether it is for the wanted rows, rather than for all.
    first: int  # Its entry in the table of its kind. A step of ROWS takes those up to `end`, one row at a time.
    end: int = 0
    source: int = 0  # The buffers of the other kinds.
    target: int = 0
    target_start: int = 0  # The column of a product's first output.


class Tables(NamedTuple):
    """Record arrays of `Step`, `RowOperation`, `PackedLinear`, `PackedQuantized` and `PackedAttention`."""

    steps: np.ndarray
    row_operations: np.ndarray
    linears: np.ndarray
    quantized: np.ndarray
    attentions: np.ndarray


ADDRESS, STRIDE = 0, 1  # Columns of `buffers`. A stride counts floats.


@inlined
def _buffer(buffers: np.ndarray, number: int, rows: int, start: int = 0) -> np.ndarray:
    return float_rows(buffers[number, ADDRESS] + 4 * start, rows, buffers[number, STRIDE])


@kernel
def _apply(op: RowOperation, row: int, rows: Rows, buffers: np.ndarray) -> None:
    count = len(rows.positions)
    out, source = _buffer(buffers, op.target, count)[row], _buffer(buffers, op.source, count)
    if op.opcode == Opcode.COPY:
        rowwise.copy(out[op.target_start :], source[row, op.source_start : op.source_start + op.width])
    elif op.opcode == Opcode.GATHER:
        rowwise.copy(out, source[rows.wanted[row], : op.width])
    elif op.opcode == Opcode.ADD:
        rowwise.add(out, source[row, : op.width])
    elif op.opcode == Opcode.NORM:
        rowwise.normalize(out, floats(op.weight), floats(op.bias), np.float32(op.scalar))
    elif op.opcode == Opcode.SCALE:
        rowwise.scale(out, floats(op.weight), np.float32(1))
    elif op.opcode == Opcode.SOFT_CAP:
        rowwise.soft_cap(out[: op.width], np.float32(op.scalar))
    elif op.opcode == Opcode.ACTIVATE:
        gate, up = source[row, : op.width], source[row, op.width : op.source_width]
        rowwise.activate(out, gate, up, np.float32(op.scalar), np.float32(op.curve))
    elif op.opcode == Opcode.SEGMENT_CONV:
        segment_so_far = source[row - rows.offsets[row] : row + 1]
        adjustments = _buffer(buffers, op.adjustments, count)[row, : op.source_width]
        rowwise.convolve(out[: op.width], segment_so_far, floats(op.weight), adjustments)


@kernel
def run_steps(
    member: Member,
    tables: Tables,
    first: int,
    end: int,
    rows: Rows,
    buffers: np.ndarray,
    rounded: np.ndarray,
    workspace: Workspace,
    kv: np.ndarray,
) -> None:
    """Runs the steps from `first` to `end`. `rounded` is room for the input of any matrix product, rounded."""
    for index in range(first, end):
        step = tables.steps[index]
        count = len(rows.wanted) if step.wanted_only else len(rows.positions)
        if not count:
            return
        if step.kind == Kind.ROWS:
            for row in share(member, count):
                for entry in range(step.first, step.end):
                    _apply(tables.row_operations[entry], row, rows, buffers)
            continue
        x, out = _buffer(buffers, step.source, count), _buffer(buffers, step.target, count, step.target_start)
        if step.kind == Kind.LINEAR:
            project(member, tables.linears[step.first], x, rounded, out)
        elif step.kind == Kind.QUANTIZED:
            project_quantized(member, tables.quantized[step.first], x, rounded, out)
        else:
            store(member, tables.attentions[step.first], rows, x, kv)
            attend(member, tables.attentions[step.first], rows, x, kv, workspace, out)
