"""From a program's operations to the tables that the interpreter runs.

Each result gets a buffer, and a buffer is used again once nothing will read it, so that a small model's activations
stay in the cache. Row operations that follow each other become one step, with no wait between them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from foredraft.models.backends.cpu.attention import PackedAttention
from foredraft.models.backends.cpu.cache import Cache
from foredraft.models.backends.cpu.host import host_function
from foredraft.models.backends.cpu.interpreter import Kind, Opcode, RowOperation, Step, Tables
from foredraft.models.backends.cpu.linear import PackedLinear
from foredraft.models.backends.cpu.quantized.product import PackedQuantized
from foredraft.models.backends.cpu.records import Floats, record_array
from foredraft.models.backends.cpu.weights import PackedWeights
from foredraft.models.group import Group
from foredraft.models.program import operations as ops
from foredraft.models.program.program import readers

NO_WINDOW = 2**40


class Buffer(NamedTuple):
    """Only results of one width share a buffer, so the padding after them stays zero."""

    width: int
    wanted_only: bool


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

    def __init__(self, weights: PackedWeights, cache: Cache, group: Group | None) -> None:
        self._weights, self._cache, self._group = weights, cache, group
        self._stages: list[range | HostCall] = []
        self._steps: list[Step] = []
        self._row_operations: list[RowOperation] = []
        self._linears: list[PackedLinear] = []
        self._quantized: list[PackedQuantized] = []
        self._attentions: list[PackedAttention] = []
        self._constants: list[np.ndarray] = []
        self._buffers: list[Buffer] = []
        self._free: defaultdict[Buffer, list[int]] = defaultdict(list)
        self._wanted_only = False  # Whether `Wanted` has been passed.
        self._can_join_step = False  # Whether the last step can take one more row operation.

    def lower(self, operations: Sequence[ops.Operation], outputs: Sequence[ops.Operation | None] = ()) -> Lowered:
        read_by, buffer_of = readers(operations), dict[ops.Operation, int]()
        for op in operations:
            spent = {buffer_of[x] for x in op.inputs if read_by[x][-1] is op and x not in outputs}
            buffer_of[op] = self._emit(op, [buffer_of[x] for x in op.inputs], spent)
            for number in sorted(spent - {buffer_of[op]}):
                self._free[self._buffers[number]].append(number)
        tables = Tables(
            record_array(Step, self._steps),
            record_array(RowOperation, self._row_operations),
            record_array(PackedLinear, self._linears),
            record_array(PackedQuantized, self._quantized),
            record_array(PackedAttention, self._attentions),
        )
        kept = [None if output is None else buffer_of[output] for output in outputs]
        return Lowered(self._stages, tables, self._buffers, kept, self._constants)

    def _emit(self, op: ops.Operation, sources: list[int], spent: set[int]) -> int:
        """Adds the work of `op`, and returns the buffer of its result. Nothing later reads the `spent` buffers."""
        self._wanted_only |= isinstance(op, ops.Wanted)
        works_in_place = isinstance(op, ops.Add | ops.Norm | ops.Scale | ops.SoftCap)
        target = sources[0] if works_in_place and sources[0] in spent else self._take_buffer(op.width)

        def for_each_row(opcode: Opcode, source: int = target, width: int = op.width, **fields: Any) -> None:
            self._add_row_operation(RowOperation(opcode, target, source, width, **fields))

        if works_in_place and target != sources[0]:
            for_each_row(Opcode.COPY, sources[0])
        match op:
            case ops.Add():
                for_each_row(Opcode.ADD, sources[1])
            case ops.Norm():
                for_each_row(Opcode.NORM, weight=self._keep(op.weight), bias=self._keep(op.bias), scalar=op.epsilon)
            case ops.Scale():
                for_each_row(Opcode.SCALE, weight=self._keep(op.factors))
            case ops.SoftCap():
                for_each_row(Opcode.SOFT_CAP, scalar=op.cap)
            case ops.Activate():
                slope, curve = ops.SLOPE_AND_CURVE[op.function]
                for_each_row(Opcode.ACTIVATE, sources[0], source_width=op.inputs[0].width, scalar=slope, curve=curve)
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
                adjustments = {"adjustments": sources[1], "source_width": op.inputs[1].width}
                for_each_row(Opcode.SEGMENT_CONV, sources[0], weight=self._keep(op.base), **adjustments)
            case ops.Linear():
                self._add_products(op, sources[0], target)
            case ops.Attention():
                if sources[0] not in spent:
                    raise TypeError("attention rotates its keys in place, so nothing after it may read its input")
                self._add_step(Kind.ATTENTION, len(self._attentions), source=sources[0], target=target)
                self._attentions.append(self._pack_attention(op))
            case _:
                self._stages.append(HostCall(host_function(op, self._weights, self._group), sources, target))
                self._can_join_step = False
        return target

    def _take_buffer(self, width: int) -> int:
        buffer = Buffer(width, self._wanted_only)
        if self._free[buffer]:
            return self._free[buffer].pop()
        self._buffers.append(buffer)
        return len(self._buffers) - 1

    def _add_products(self, op: ops.Linear, source: int, target: int) -> None:
        """A step for each part, from left to right, since a part writes zeros to the end of its last panel."""
        start = 0
        for panels in self._weights.products[op]:
            bias = self._keep(None if op.bias is None else op.bias[start : start + panels.outputs])
            record = panels.record._replace(bias=bias)
            if isinstance(record, PackedQuantized):
                self._add_step(Kind.QUANTIZED, len(self._quantized), source=source, target=target, target_start=start)
                self._quantized.append(record)
            else:
                self._add_step(Kind.LINEAR, len(self._linears), source=source, target=target, target_start=start)
                self._linears.append(record)
            start += panels.outputs

    def _add_row_operation(self, operation: RowOperation) -> None:
        """One that reads other rows than its own is a step by itself, since other threads write those rows."""
        reads_other_rows = operation.opcode in (Opcode.GATHER, Opcode.SEGMENT_CONV)
        if reads_other_rows or not self._can_join_step:
            self._add_step(Kind.ROWS, len(self._row_operations))
        self._row_operations.append(operation)
        self._steps[-1] = self._steps[-1]._replace(end=len(self._row_operations))
        self._can_join_step = not reads_other_rows

    def _add_step(self, kind: Kind, first: int, **buffers: int) -> None:
        start = len(self._steps)
        if self._stages and isinstance(last := self._stages[-1], range):
            start = last.start
            self._stages.pop()
        self._steps.append(Step(kind, self._wanted_only, first, **buffers))
        self._stages.append(range(start, len(self._steps)))
        self._can_join_step = False

    def _keep(self, constant: torch.Tensor | None) -> Floats:
        if constant is None:
            return Floats()
        self._constants.append(array := constant.contiguous().numpy())
        return Floats.of(array)

    def _pack_attention(self, op: ops.Attention) -> PackedAttention:
        query_norm, key_norm, epsilon, _ = op.norms or (None, None, 0.0, False)
        return PackedAttention(
            heads=op.heads.queries,
            kv_heads=op.heads.kv,
            head_size=op.heads.size,
            plane_offset=self._cache.plane_offsets[op.plane],
            value_bytes=self._cache.value_bytes,
            query_norm=self._keep(query_norm),
            key_norm=self._keep(key_norm),
            epsilon=epsilon,
            rope=self._keep(op.rope),
            rope_pairs=0 if op.rope is None else op.rope.shape[2],
            scale=op.scale,
            cap=op.cap or 0.0,
            window=op.window or NO_WINDOW,
            causal=op.causal,
        )
