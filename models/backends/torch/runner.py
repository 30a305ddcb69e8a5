"""The runner that computes a program one operation at a time, in torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from foredraft.decoding.batch import ONE_STATE, PAGE_SIZE, Segment, StateSizes
from foredraft.models.backends.launches import Launch, Launches
from foredraft.models.backends.torch import experts, functions, recurrence
from foredraft.models.group import Group
from foredraft.models.program import operations as ops
from foredraft.models.program.program import Program
from foredraft.models.runner import Batch, PackedRows, Result
from foredraft.models.weights.matrix import FloatMatrix, Matrix


class _Pass(NamedTuple):
    """What the operations read of a batch, on the device."""

    tokens: torch.Tensor
    positions: torch.Tensor
    offsets: torch.Tensor
    wanted: torch.Tensor
    features: torch.Tensor | None
    spans: list[list[functions.Span]]  # For each plane.
    planes: list[torch.Tensor]
    narrowing: int  # How many positions are taken off each sliding window.
    walks: list[recurrence.Walk]
    states: list[recurrence.StatePlane]


class TorchRunner:
    kernels = "torch"
    warning = None

    def __init__(self, program: Program, device: str = "cpu", group: Group | None = None) -> None:
        self.shape, self._planes = program.shape, program.planes
        self._device, self._dtype = torch.device(device), program.dtype
        self.page_bytes, self.sliding = program.page_bytes, program.sliding
        self.state_bytes, self._state_planes = program.state_bytes, program.state_planes
        # What several operations share, such as a tied table, is placed once.
        place = cache(lambda x: x.to(device) if isinstance(x, torch.Tensor) else _dense_on(self._device, x))

        def launches(operations: Sequence[ops.Operation]) -> list[Launch]:
            return [
                Launch(torch_function(operation, place, group), operation.inputs, (operation,))
                for operation in operations
            ]

        self._pass = Launches(launches(program.operations), outputs=[program.output, program.features])
        self._ingest = Launches(launches(program.ingest)) if program.ingest else None
        self._narrowing = 0
        self.reserve(1)

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        self._cache: list[torch.Tensor] = []  # Never two at once.
        self._states: list[recurrence.StatePlane] = []
        counts = {False: pages, True: sliding_pages or pages}
        sizes = [(2, plane.kv_heads, counts[plane.slides] * PAGE_SIZE, plane.head_size) for plane in self._planes]
        self._cache = [torch.empty(size, dtype=self._dtype, device=self._device) for size in sizes]
        self._reserved = states
        for floats in self._state_planes:
            slots, log = (torch.empty(size, device=self._device) for size in zip(states, floats, strict=True))
            self._states.append(recurrence.StatePlane(slots, log))

    def narrow_windows(self, by: int) -> None:
        self._narrowing = by

    def run(self, batch: Batch) -> Result:
        batch.meanwhile()
        rows = (torch.from_numpy(column).to(self._device) for column in PackedRows.of(batch.segments))
        features = None if batch.features is None else torch.from_numpy(batch.features).to(self._device).float()
        attention = (self._spans(batch.segments), self._cache, self._narrowing)
        this_pass = _Pass._make([*rows, features, *attention, self._walks(batch.segments), self._states])
        if self._ingest and features is not None:
            self._ingest.run(this_pass)
            return Result(())
        output, tapped = self._pass.run(this_pass)
        return Result(output.cpu().numpy(), None if tapped is None else tapped.cpu().numpy())

    def _spans(self, segments: Sequence[Segment]) -> list[list[functions.Span]]:
        sliding = [segment.in_sliding_layers() for segment in segments]
        by_kind = {
            slides: locate(sliding if slides else segments, self._device) for slides in {p.slides for p in self._planes}
        }
        return [by_kind[plane.slides] for plane in self._planes]

    def _walks(self, segments: Sequence[Segment]) -> list[recurrence.Walk]:
        walks, row = [], 0
        for segment in segments if self._states else ():
            use, rows = segment.checked_state(self._reserved), slice(row, row := row + len(segment.tokens))
            walks.append(recurrence.Walk(rows, segment.start - len(use.replay), use))
        return walks


def locate(segments: Sequence[Segment], device: torch.device) -> list[functions.Span]:
    """Where each segment is in the pass and in the cache."""
    spans, row = [], 0
    for segment in segments:
        slots = (np.array(segment.pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[: segment.end]
        fork = None if segment.fork is None else (segment.fork, segment.pages[segment.start // PAGE_SIZE])
        rows = slice(row, row := row + len(segment.tokens))
        spans.append(functions.Span(rows, segment.start, torch.from_numpy(slots).to(device), fork, segment.causal))
    return spans


def _dense_on(device: torch.device, matrix: Matrix) -> torch.Tensor:
    """The matrix's values on the device.

    On a CPU, floats may stay a view into their file. Codes are made dense in pieces, never all in float32.
    """
    return matrix.dense().to(device) if isinstance(matrix, FloatMatrix) else matrix.copy_to(device)


def torch_function(
    op: ops.Operation, place: Callable[..., torch.Tensor], group: Group | None
) -> Callable[..., torch.Tensor]:
    """What computes `op` from the pass and its inputs. `place` puts a constant or a matrix on the device.

    It keeps no reference to `op`, which would keep the checkpoint's files mapped.
    """
    width = op.width

    def optional(constant: torch.Tensor | None) -> torch.Tensor | None:
        return None if constant is None else place(constant)

    match op:
        case ops.Embed(by_position=by_position):
            table = place(op.table)
            return lambda p: table.index_select(0, p.positions if by_position else p.tokens).float()
        case ops.Input():
            return lambda p: p.tokens.new_zeros(len(p.tokens), width).float() if p.features is None else p.features
        case ops.Norm(epsilon=epsilon, groups=groups):
            weight, bias = place(op.weight), optional(op.bias)
            return lambda _, x: functions.norm(x, weight, bias, epsilon, groups)
        case ops.Linear():
            weights, bias = [place(matrix) for matrix in op.matrices], optional(op.bias)
            return lambda _, x: functions.linear(x, weights, bias)
        case ops.Activate(gated=gated):
            function = functions.activation(op.function)
            return lambda _, x: functions.activate(x, function, gated)
        case ops.Gate():
            function = functions.activation(op.function)
            return lambda _, x, gates: x * function(gates)
        case ops.Add():
            return lambda _, x, y: x + y
        case ops.Scale():
            factors = place(op.factors)
            return lambda _, x: x * factors
        case ops.SoftCap(cap=cap):
            return lambda _, x: functions.soft_cap(x, cap)
        case ops.Slice(start=start):
            return lambda _, x: x[:, start : start + width]
        case ops.Concat():
            return lambda _, *parts: torch.cat(parts, 1)
        case ops.Wanted():
            return lambda p, x: x[p.wanted]
        case ops.Attention(plane=plane):
            norms = op.norms and op.norms._replace(query=place(op.norms.query), key=place(op.norms.key))
            placed = replace(op, inputs=(), rope=optional(op.rope), norms=norms, sinks=optional(op.sinks))
            narrow = cache(lambda by: replace(placed, window=ops.narrowed(placed.window, by)))
            return lambda p, qkv: functions.attention(
                qkv, narrow(p.narrowing), p.positions, p.spans[plane], p.planes[plane]
            )
        case ops.Route():
            routing = op.routing._replace(scales=optional(op.routing.scales), bias=optional(op.routing.bias))
            return lambda _, logits: experts.route(logits, routing)
        case ops.Experts():
            mlps = [
                experts.PlacedExpert(list(map(place, up)), place(down), optional(up_bias), optional(down_bias))
                for up, down, up_bias, down_bias in op.experts
            ]
            if isinstance(op.function, ops.Clamp):
                function = partial(experts.activate_clamped, clamp=op.function)
            else:
                function = partial(functions.activate, function=functions.activation(op.function), gated=op.gated)
            return lambda _, x, routes: experts.mix(x, routes, mlps, function)
        case ops.Conv(plane=plane):
            weight, bias, function = place(op.weight), optional(op.bias), functions.activation(op.function)
            return lambda p, x: function(recurrence.conv(x, weight, bias, p.walks, p.states[plane]))
        case ops.Scan(plane=plane):
            scan = replace(op, inputs=(), rates=place(op.rates), step_bias=place(op.step_bias), skip=optional(op.skip))
            return lambda p, qkv, raw: recurrence.scan(qkv, raw, scan, p.walks, p.states[plane])
        case ops.SegmentConv():
            base = place(op.base)
            return lambda p, x, adjustments: functions.segment_conv(x, adjustments, base, p.offsets)
        case ops.TopK():
            return lambda _, x: functions.top_k(x, width // 2)
        case ops.SumRanks() if group:
            return lambda _, part: group.sum(part)
        case ops.JoinRanks() if group:
            return lambda _, part: group.join(part)[:, :width]
    raise TypeError(f"the torch back end cannot run {type(op).__name__}")
