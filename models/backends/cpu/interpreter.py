"""A whole forward pass as one kernel, which loops over the tables of a lowered program.

A pass is bound by memory. Python between its layers would stall the stream of weights, and idle the other threads.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.activations import PackedActivation, activate
from foredraft.models.backends.cpu.attention import Rows, Workspace, attend, store
from foredraft.models.backends.cpu.conv import convolve
from foredraft.models.backends.cpu.experts import Visits, combine, project_experts, sort_visits
from foredraft.models.backends.cpu.linear import project
from foredraft.models.backends.cpu.quantized.product import project_quantized
from foredraft.models.backends.cpu.records import Floats, float_rows, floats
from foredraft.models.backends.cpu.routing import PackedRouting, route
from foredraft.models.backends.cpu.scan import scan
from foredraft.models.backends.cpu.states import Walks
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.jit import inlined, kernel


class Opcode(IntEnum):
    """What a `RowOperation` does to its row of `target`."""

    COPY = 0  # `width` values of `source`, from `source_start` to `target_start`.
    GATHER = 1  # The wanted row of `source`.
    ADD = 2  # `source`, in place.
    NORM = 3  # In place, as are the next two, and of each `source_width` values. `scalar` is epsilon.
    SCALE = 4
    SOFT_CAP = 5  # `scalar` is the cap.
    ACTIVATE = 6  # Of `source`, which has `source_width` values.
    GATE = 7  # `source`, times the activation of `source_width` values of `other`.
    SEGMENT_CONV = 8  # Of `source`, with `source_width` adjustments in `other`. `weight` is the base.
    ROUTE = 9  # By `source_width` logits in `source`. `other` is room for as many.
    VISIT = 10  # The row of `source` that makes this visit.
    COMBINE = 11  # The results of the row's visits in `source`, by the `source_width` weights of its route in `other`.


class RowOperation(NamedTuple):
    """Work that each row does for itself. `target`, `source` and `other` are numbers of buffers."""

    opcode: int
    target: int
    source: int
    width: int
    source_width: int = 0
    source_start: int = 0
    target_start: int = 0
    other: int = 0
    weight: Floats = Floats()
    bias: Floats = Floats()
    scalar: float = 0.0
    activation: PackedActivation = PackedActivation()
    routing: PackedRouting = PackedRouting()


class Kind(IntEnum):
    ROWS = 0
    LINEAR = 1
    QUANTIZED = 2
    ATTENTION = 3
    SORT_VISITS = 4  # Of the routes in `source`, to `end` experts.
    EXPERTS = 5  # Its entries go up to `end`, one for each expert.
    CONV = 6
    SCAN = 7  # `other` has the raw time steps, and `room` is for the rows' entries.


class Step(NamedTuple):
    """Work that the threads share, and finish before any of them goes on."""

    kind: int
    wanted_only: bool  # Whether it is for the wanted rows, rather than for all.
    visits: int  # How many rows of its target each of those has. It is 1 outside a mixture of experts.
    first: int  # Its entry in the table of its kind. A step of ROWS takes those up to `end`, one row at a time.
    end: int = 0
    source: int = 0  # The buffers of the other kinds.
    target: int = 0
    other: int = 0
    room: int = 0
    target_start: int = 0  # The column of a product's first output.


class Tables(NamedTuple):
    """A record array for `Step`, for `RowOperation`, and for each kind of packed operation."""

    steps: np.ndarray
    row_operations: np.ndarray
    linears: np.ndarray
    quantized: np.ndarray
    attentions: np.ndarray
    expert_products: np.ndarray
    convs: np.ndarray
    scans: np.ndarray


ADDRESS, STRIDE = 0, 1  # Columns of `buffers`. A stride counts floats.


@inlined
def _buffer(buffers: np.ndarray, number: int, rows: int, start: int = 0) -> np.ndarray:
    return float_rows(buffers[number, ADDRESS] + 4 * start, rows, buffers[number, STRIDE])


@kernel
def _apply(op: RowOperation, row: int, rows: Rows, buffers: np.ndarray, visits: Visits) -> None:
    count = max(len(rows.positions), len(visits.rows))  # No buffer has more rows.
    out, source = _buffer(buffers, op.target, count)[row], _buffer(buffers, op.source, count)
    other = _buffer(buffers, op.other, count)[row]
    if op.opcode == Opcode.COPY:
        rowwise.copy(out[op.target_start :], source[row, op.source_start : op.source_start + op.width])
    elif op.opcode == Opcode.GATHER:
        rowwise.copy(out, source[rows.wanted[row], : op.width])
    elif op.opcode == Opcode.ADD:
        rowwise.add(out, source[row, : op.width])
    elif op.opcode == Opcode.NORM:
        for start in range(0, op.width, op.source_width):
            weight, bias = floats(op.weight)[start:][: op.source_width], floats(op.bias)[start:][: op.source_width]
            rowwise.normalize(out[start:], weight, bias, np.float32(op.scalar))
    elif op.opcode == Opcode.SCALE:
        rowwise.scale(out, floats(op.weight), np.float32(1))
    elif op.opcode == Opcode.SOFT_CAP:
        rowwise.soft_cap(out[: op.width], np.float32(op.scalar))
    elif op.opcode == Opcode.ACTIVATE:
        activate(op.activation, out, source[row, : op.width], source[row, op.width : op.source_width])
    elif op.opcode == Opcode.GATE:
        activate(op.activation, out, other[: op.source_width], source[row, : op.width])
    elif op.opcode == Opcode.SEGMENT_CONV:
        segment_so_far = source[row - rows.offsets[row] : row + 1]
        rowwise.convolve(out[: op.width], segment_so_far, floats(op.weight), other[: op.source_width])
    elif op.opcode == Opcode.ROUTE:
        route(op.routing, out, source[row, : op.source_width], other[: op.source_width])
    elif op.opcode == Opcode.VISIT:
        rowwise.copy(out, source[visits.rows[row], : op.width])
    elif op.opcode == Opcode.COMBINE:
        top_k = op.source_width
        combine(out[: op.width], source, visits.places[row * top_k :], other[top_k : 2 * top_k])


@kernel
def run_steps(
    member: Member,
    tables: Tables,
    first: int,
    end: int,
    rows: Rows,
    buffers: np.ndarray,
    rounded: np.ndarray,
    visits: Visits,
    workspace: Workspace,
    kv: np.ndarray,
    sliding_rows: Rows,
    sliding_kv: np.ndarray,
    walks: Walks,
) -> None:
    """Runs the steps from `first` to `end`. `rounded` is room for the input of any matrix product, rounded."""
    for index in range(first, end):
        step = tables.steps[index]
        count = step.visits * (len(rows.wanted) if step.wanted_only else len(rows.positions))
        if not count:
            return
        if step.kind == Kind.ROWS:
            for row in share(member, count):
                for entry in range(step.first, step.end):
                    _apply(tables.row_operations[entry], row, rows, buffers, visits)
            continue
        x, out = _buffer(buffers, step.source, count), _buffer(buffers, step.target, count, step.target_start)
        if step.kind == Kind.LINEAR:
            project(member, tables.linears[step.first], x, rounded, out)
        elif step.kind == Kind.QUANTIZED:
            project_quantized(member, tables.quantized[step.first], x, rounded, out)
        elif step.kind == Kind.ATTENTION:
            attention = tables.attentions[step.first]
            places, memory = (sliding_rows, sliding_kv) if attention.slides else (rows, kv)
            store(member, attention, places, x, memory)
            attend(member, attention, places, x, memory, workspace, out)
        elif step.kind == Kind.SORT_VISITS:
            for _ in share(member, 1):
                sort_visits(visits, x[: count // step.visits], step.visits, step.end)
        elif step.kind == Kind.EXPERTS:
            products = tables.expert_products[step.first : step.end]
            project_experts(member, products, tables.linears, tables.quantized, visits, x, rounded, out)
        elif step.kind == Kind.CONV:
            convolve(member, tables.convs[step.first], walks, x, out)
        else:
            raw, entries = _buffer(buffers, step.other, count), _buffer(buffers, step.room, count)
            scan(member, tables.scans[step.first], walks, x, raw, entries, out)
