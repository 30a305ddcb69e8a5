"""From a program's operations to the tables that the interpreter runs.

Each result gets a buffer, and a buffer is used again once nothing will read it, so that a small model's activations
stay in the cache. Row operations that follow each other become one step, with no wait between them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from foredraft.models.backends.cpu.activations import PackedActivation
from foredraft.models.backends.cpu.attention import PackedAttention
from foredraft.models.backends.cpu.conv import PackedConv
from foredraft.models.backends.cpu.experts import ExpertProduct
from foredraft.models.backends.cpu.host import host_function
from foredraft.models.backends.cpu.interpreter import Kind, Opcode, RowOperation, Step, Tables
from foredraft.models.backends.cpu.linear import PackedLinear
from foredraft.models.backends.cpu.quantized.product import PackedQuantized
from foredraft.models.backends.cpu.records import record_array
from foredraft.models.backends.cpu.scan import PackedScan
from foredraft.models.backends.cpu.settings import Settings
from foredraft.models.backends.cpu.states import floats_of
from foredraft.models.backends.cpu.weights import PackedWeights, Panels
from foredraft.models.group import Group
from foredraft.models.program import operations as ops
from foredraft.models.program.program import readers

# In the order of `Tables`.
_RECORDS = (Step, RowOperation, PackedLinear, PackedQuantized, PackedAttention, ExpertProduct, PackedConv, PackedScan)
_READ_OTHER_ROWS = (Opcode.GATHER, Opcode.SEGMENT_CONV, Opcode.VISIT, Opcode.COMBINE)


class Buffer(NamedTuple):
    """The shape of a buffer. Only results of one width share a buffer, so the padding after them stays zero."""

    width: int
    wanted_only: bool
    visits: int  # As in `Step`.


class HostCall(NamedTuple):
    """An operation that Python computes between two calls of the kernel."""

    function: Callable[..., np.ndarray]  # From the pass and the rows of each source.
    sources: list[int]
    target: int


class Lowered(NamedTuple):
    stages: list[range | HostCall]  # A whole pass: ranges of steps, and the host's calls between them.
    tables: Tables
    buffers: list[Buffer]
    outputs: list[int | None]  # Their buffers.
    constants: list[np.ndarray]  # What the tables point to, apart from the packed weights.


class Lowering:
    """Lowers one list of operations."""

    def __init__(self, weights: PackedWeights, settings: Settings, group: Group | None) -> None:
        self._weights, self._settings, self._group = weights, settings, group
        self._stages: list[range | HostCall] = []
        self._tables: dict[type, list[Any]] = {kind: [] for kind in _RECORDS}
        self._buffers: list[Buffer] = []
        self._free: defaultdict[Buffer, list[int]] = defaultdict(list)
        self._wanted_only = False  # Whether `Wanted` has been passed.
        self._visits = 1  # As in `Step`, for what is being added.
        self._can_join_step = False  # Whether the last step can take one more row operation.

    def lower(self, operations: Sequence[ops.Operation], outputs: Sequence[ops.Operation | None] = ()) -> Lowered:
        read_by, buffer_of = readers(operations), dict[ops.Operation, int]()
        for op in operations:
            spent = {buffer_of[x] for x in op.inputs if read_by[x][-1] is op and x not in outputs}
            buffer_of[op] = self._emit(op, [buffer_of[x] for x in op.inputs], spent)
            self._release(*sorted(spent - {buffer_of[op]}))
        tables = Tables(*(record_array(kind, records) for kind, records in self._tables.items()))
        kept = [None if output is None else buffer_of[output] for output in outputs]
        return Lowered(self._stages, tables, self._buffers, kept, self._settings.constants)

    def _emit(self, op: ops.Operation, sources: list[int], spent: set[int]) -> int:
        """Adds the work of `op`, and returns the buffer of its result. Nothing later reads the `spent` buffers."""
        self._wanted_only |= isinstance(op, ops.Wanted)
        works_in_place = isinstance(op, ops.Add | ops.Norm | ops.Scale | ops.SoftCap)
        target = sources[0] if works_in_place and sources[0] in spent else self._take_buffer(op.width)

        def for_each_row(opcode: Opcode, source: int = target, width: int = op.width, **fields: Any) -> None:
            self._add_row_operation(RowOperation(opcode, target, source, width, **fields))

        if works_in_place and target != sources[0]:
            for_each_row(Opcode.COPY, sources[0])
        if isinstance(op, ops.Attention | ops.Scan) and sources[0] not in spent:
            raise TypeError(f"{type(op).__name__} changes its input in place, so nothing after it may read that")
        settings, keep = self._settings, self._settings.keep
        match op:
            case ops.Add():
                for_each_row(Opcode.ADD, sources[1])
            case ops.Norm():
                weight, bias, run = keep(op.weight), keep(op.bias), op.width // op.groups
                for_each_row(Opcode.NORM, source_width=run, weight=weight, bias=bias, scalar=op.epsilon)
            case ops.Scale():
                for_each_row(Opcode.SCALE, weight=keep(op.factors))
            case ops.SoftCap():
                for_each_row(Opcode.SOFT_CAP, scalar=op.cap)
            case ops.Activate():
                activation = PackedActivation.of(op.function)
                for_each_row(Opcode.ACTIVATE, sources[0], source_width=op.inputs[0].width, activation=activation)
            case ops.Gate():
                gates = {"other": sources[1], "source_width": op.inputs[1].width}
                for_each_row(Opcode.GATE, sources[0], activation=PackedActivation.of(op.function), **gates)
            case ops.Slice():
                for_each_row(Opcode.COPY, sources[0], source_start=op.start)
            case ops.Concat():
                start = 0
                for source, part in zip(sources, op.inputs, strict=True):
                    for_each_row(Opcode.COPY, source, part.width, target_start=start)
                    start += part.width
            case ops.Wanted():
                for_each_row(Opcode.GATHER, sources[0])
            case ops.SegmentConv():
                adjustments = {"other": sources[1], "source_width": op.inputs[1].width}
                for_each_row(Opcode.SEGMENT_CONV, sources[0], weight=keep(op.base), **adjustments)
            case ops.Route():
                room, routing = self._take_buffer(experts := op.inputs[0].width), settings.routing(op.routing)
                for_each_row(Opcode.ROUTE, sources[0], source_width=experts, other=room, routing=routing)
                self._release(room)
            case ops.Linear():
                self._add_products(op, sources[0], target)
            case ops.Experts():
                self._add_experts(op, sources[0], sources[1], target)
            case ops.Attention():
                self._add_step(Kind.ATTENTION, self._enter(settings.attention(op)), source=sources[0], target=target)
            case ops.Conv():
                self._add_step(Kind.CONV, self._enter(settings.conv(op)), source=sources[0], target=target)
            case ops.Scan():
                room, entry = self._take_buffer(floats_of(op).entries), self._enter(settings.scan(op))
                self._add_step(Kind.SCAN, entry, source=sources[0], other=sources[1], room=room, target=target)
                self._release(room)
            case _:
                self._stages.append(HostCall(host_function(op, self._weights, self._group), sources, target))
                self._can_join_step = False
        return target

    def _take_buffer(self, width: int) -> int:
        buffer = Buffer(width, self._wanted_only, self._visits)
        if self._free[buffer]:
            return self._free[buffer].pop()
        self._buffers.append(buffer)
        return len(self._buffers) - 1

    def _release(self, *numbers: int) -> None:
        for number in numbers:
            self._free[self._buffers[number]].append(number)

    def _enter(self, record: tuple) -> int:
        """Appends a record to the table of its kind, and returns its place there."""
        table = self._tables[type(record)]
        table.append(record)
        return len(table) - 1

    def _enter_product(self, panels: Panels, bias: torch.Tensor | None, start: int) -> ExpertProduct:
        """Enters the record for the part of a product that begins at the output `start`."""
        own_bias = self._settings.keep(None if bias is None else bias[start : start + panels.outputs])
        record = panels.record._replace(bias=own_bias)
        return ExpertProduct(isinstance(record, PackedQuantized), self._enter(record))

    def _add_products(self, op: ops.Linear, source: int, target: int) -> None:
        """A step for each part, from left to right, since a part writes zeros to the end of its last panel."""
        start = 0
        for panels in self._weights.products[op]:
            is_quantized, entry = self._enter_product(panels, op.bias, start)
            kind = Kind.QUANTIZED if is_quantized else Kind.LINEAR
            self._add_step(kind, entry, source=source, target=target, target_start=start)
            start += panels.outputs

    def _add_experts(self, op: ops.Experts, source: int, routes: int, target: int) -> None:
        top_k = self._visits = op.inputs[1].width // 2
        widths = (op.inputs[0].width, op.units * (2 if op.gated else 1), op.units, op.width)
        visiting, raised, activated, results = buffers = [self._take_buffer(width) for width in widths]
        ups, downs = self._weights.experts[op]
        self._add_step(Kind.SORT_VISITS, 0, end=len(op.experts), source=routes)
        self._add_row_operation(RowOperation(Opcode.VISIT, visiting, source, widths[0]))
        self._add_expert_products(ups, [expert.up_bias for expert in op.experts], visiting, raised)
        activation = PackedActivation.of(op.function)
        self._add_row_operation(
            RowOperation(Opcode.ACTIVATE, activated, raised, op.units, widths[1], activation=activation)
        )
        self._add_expert_products(downs, [expert.down_bias for expert in op.experts], activated, results)
        self._visits = 1
        self._add_row_operation(RowOperation(Opcode.COMBINE, target, results, op.width, top_k, other=routes))
        self._release(*buffers)

    def _add_expert_products(
        self, parts: Sequence[Sequence[Panels]], biases: Sequence[torch.Tensor | None], source: int, target: int
    ) -> None:
        """As `_add_products`. Each part has panels for every expert."""
        start = 0
        for part in parts:
            first = len(self._tables[ExpertProduct])
            for panels, bias in zip(part, biases, strict=True):
                self._enter(self._enter_product(panels, bias, start))
            self._add_step(Kind.EXPERTS, first, end=first + len(part), source=source, target=target, target_start=start)
            start += part[0].outputs

    def _add_row_operation(self, operation: RowOperation) -> None:
        """Adds it to the last step if it can, and else to a new one.

        One that reads other rows than its own is a step by itself, since other threads write those rows.
        """
        reads_other_rows, entry = operation.opcode in _READ_OTHER_ROWS, self._enter(operation)
        if reads_other_rows or not self._can_join_step:
            self._add_step(Kind.ROWS, entry)
        steps = self._tables[Step]
        steps[-1] = steps[-1]._replace(end=entry + 1)
        self._can_join_step = not reads_other_rows

    def _add_step(self, kind: Kind, first: int, **fields: int) -> None:
        start = number = self._enter(Step(kind, self._wanted_only, self._visits, first, **fields))
        if self._stages and isinstance(last := self._stages[-1], range):
            start = last.start
            self._stages.pop()
        self._stages.append(range(start, number + 1))
        self._can_join_step = False
