"""From a program's operations to launches. Neighbours are fused, so that a layer of Llama is nine kernels.

A value is [rows, width]. That of a matrix product, of experts, or of a sum over the ranks, is [parts, rows, width],
which the next kernel adds up as it reads. A slice is a view of either. The residual stream, all sums and the logits
are float32. What a matrix product reads has the weights' type.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from foredraft.models.backends.activations import Activation
from foredraft.models.backends.gpu.attention import attend
from foredraft.models.backends.gpu.cache import store
from foredraft.models.backends.gpu.conv import ConvWeights, conv
from foredraft.models.backends.gpu.embedding import look_up
from foredraft.models.backends.gpu.experts import ExpertWeights, mix
from foredraft.models.backends.gpu.layout import Layout
from foredraft.models.backends.gpu.linear import LinearWeights, interleave, vendor_parts
from foredraft.models.backends.gpu.placement import Placement
from foredraft.models.backends.gpu.routing import route
from foredraft.models.backends.gpu.rowwise import (
    NormWeights,
    UpdateWeights,
    activate_parts,
    add_norm,
    add_up,
    apply_gates,
    norm_groups,
)
from foredraft.models.backends.gpu.scan import ScanWeights, scan
from foredraft.models.backends.gpu.walks import Walks
from foredraft.models.backends.launches import Launch
from foredraft.models.backends.torch.recurrence import StatePlane
from foredraft.models.backends.torch.runner import torch_function
from foredraft.models.group import Group
from foredraft.models.program import operations as ops
from foredraft.models.program.program import readers

Multiply = Callable[[torch.Tensor, LinearWeights], torch.Tensor]  # `linear_parts` or `vendor_parts`.


class Pass(NamedTuple):
    """What the launches read of a batch. The first four are cut to the rows of its bucket."""

    tokens: torch.Tensor
    positions: torch.Tensor
    offsets: torch.Tensor
    features: torch.Tensor
    layout: Layout
    planes: Sequence[torch.Tensor]
    layouts: Sequence[Layout]  # Of each plane. Those of sliding layers have other pages.
    narrowing: int  # How many positions are taken off each sliding window.
    walks: Walks
    states: Sequence[StatePlane]


class Lowering:
    def __init__(self, device: torch.device, dtype: torch.dtype, multiply: Multiply, group: Group | None) -> None:
        self._device, self._dtype, self._multiply, self._group = device, dtype, multiply, group
        self._matrices = Placement(device, keeps_packed=multiply is not vendor_parts)
        self._place = cache(lambda constant: constant.contiguous().to(device))  # What is shared is placed once.
        # For a norm that is rounded for some products, what stands for its float32 value, which a router reads.
        self._unrounded: dict[ops.Operation, ops.Operation] = {}

    def lower(self, operations: Sequence[ops.Operation]) -> list[Launch]:
        """The launches that compute `operations`. They keep no reference to them, apart from their own fields."""
        read_by = readers(operations)
        launches: dict[ops.Operation, Launch] = {}  # By the operation that each begins with.
        fused: set[ops.Operation] = set()
        for op in operations:
            norm = next((reader for reader in read_by[op] if isinstance(reader, ops.Norm) and reader.groups == 1), None)
            if isinstance(op, ops.Linear) and [type(reader) for reader in read_by[op]] == [ops.Activate]:
                launches[op] = self._linear(op, *read_by[op])  # type: ignore[arg-type]
            elif isinstance(op, ops.Add) and norm:
                update = op.inputs[1]
                absorbs_update = update in launches and read_by[update] == [op] and _only_weighs(update, norm)
                if absorbs_update:
                    del launches[update]
                launches[op] = self._norm(norm, read_by[norm], op, absorbs_update)
            elif op not in fused:
                launches[op] = self._alone(op, read_by[op])
            fused.update(launches[op].results if op in launches else ())
        return list(launches.values())

    def _alone(self, op: ops.Operation, its_readers: Sequence[ops.Operation]) -> Launch:
        dtype = self._dtype if all(map(self._rounds_its_input, its_readers)) and its_readers else torch.float32
        match op:
            case ops.Embed(by_position=by_position, width=width):
                (table,) = self._matrices.stacks([op.table])
                return Launch(lambda p: look_up(table, p.positions if by_position else p.tokens, width), [], [op])
            case ops.Linear():
                return self._linear(op)
            case ops.Attention():
                return self._attention(op)
            case ops.Norm(groups=1):
                return self._norm(op, its_readers)
            case ops.Norm(groups=groups):
                norm = self._norm_weights(op)
                return _on_parts(op, lambda _, x: norm_groups(x, norm, groups, dtype))
            case ops.Activate(gated=gated):
                activation = Activation.of(op.function)
                return _on_parts(op, lambda _, x: activate_parts(x, activation, gated, dtype))
            case ops.Gate():
                activation = Activation.of(op.function)
                return _on_parts(op, lambda _, x, gates: apply_gates(gates, x, activation, dtype))
            case ops.SoftCap(cap=cap):
                return _on_parts(op, lambda _, x: add_up(x, cap=cap))
            case ops.Slice(start=start, width=width):
                return Launch(lambda _, x: x.narrow(-1, start, width), op.inputs, [op])
            case ops.Route(routing=routing):
                routing = routing._replace(scales=self._optional(routing.scales), bias=self._optional(routing.bias))
                return _on_parts(op, lambda _, logits: route(logits, routing))
            case ops.Experts():
                # cuBLAS has no part in them, so they stay packed even beside the vendor's products.
                experts = ExpertWeights.of(op, Placement(self._device))
                return Launch(lambda p, x, routes: mix(summed(x), routes, experts, p.layout.counts), op.inputs, [op])
            case ops.Conv(plane=plane):
                taps = ConvWeights(self._place(op.weight), self._optional(op.bias), Activation.of(op.function))
                return _on_parts(op, lambda p, x: conv(x, taps, p.walks, p.states[plane]))
            case ops.Scan(plane=plane):
                constants = self._place(op.rates), self._place(op.step_bias), self._optional(op.skip)
                weights = ScanWeights(op.heads, op.delta_rule, *constants, op.step_limits)
                return _on_parts(op, lambda p, qkv, raw: scan(qkv, raw, weights, p.walks, p.states[plane]))
            case ops.SumRanks() if self._group:
                return self._sum_ranks(op, self._group)
        # The rest move or combine single values, which torch does alike for a row in any batch.
        function = torch_function(op, self._place, self._group)
        return Launch(lambda p, *inputs: function(p, *map(_floats, inputs)), op.inputs, [op])

    def _linear(self, op: ops.Linear, activate: ops.Activate | None = None) -> Launch:
        inputs, matrices = op.inputs, op.matrices
        if self._needs_float32(op):  # One launch has one type, so any 16-bit matrices beside them are widened.
            inputs = tuple(self._unrounded.get(x, x) for x in inputs)
            matrices = tuple(matrix.served_in(torch.float32) for matrix in matrices)
        multiply, dtype = self._multiply, matrices[0].dtype
        bias = None if op.bias is None else op.bias.to(self._device, dtype)
        if activate is None:
            plain = LinearWeights(self._matrices.stacks(matrices), bias)
            return Launch(lambda _, x: multiply(summed(x), plain), inputs, [op])
        activation = Activation.of(activate.function)
        if not activate.gated:
            fused = LinearWeights(self._matrices.stacks(matrices), bias, activation)
        elif pairs := self._matrices.interleaved(matrices):
            fused = LinearWeights((pairs,), None if bias is None else interleave(*bias.chunk(2)), activation, True)
        else:
            apart = LinearWeights(self._matrices.stacks(matrices), bias)
            return Launch(
                lambda _, x: activate_parts(multiply(summed(x), apart), activation, True, dtype), inputs, [activate]
            )
        return Launch(lambda _, x: multiply(summed(x), fused)[0], inputs, [activate])

    def _norm(
        self,
        norm: ops.Norm,
        its_readers: Sequence[ops.Operation],
        add: ops.Add | None = None,
        absorbs_update: bool = False,
    ) -> Launch:
        """A norm of whole rows, with any `add` that is its input, and perhaps with what weighs that one's update."""
        weights, is_rounded = self._norm_weights(norm), any(map(self._rounds_its_input, its_readers))
        dtype, weighing = self._dtype if is_rounded else torch.float32, None
        results: list[ops.Operation] = [add, norm] if add else [norm]
        inputs = list(results[0].inputs)
        if absorbs_update:
            update = inputs[1]
            gains = update.weight if isinstance(update, ops.Norm) else update.factors  # type: ignore[attr-defined]
            weighing, inputs[1] = UpdateWeights(self._place(gains), isinstance(update, ops.Norm)), update.inputs[0]
        keeps_unrounded = is_rounded and any(map(self._needs_float32, its_readers))
        if keeps_unrounded:
            results.append(self._unrounded.setdefault(norm, replace(norm)))

        def launch(_: Pass, x: torch.Tensor, update: torch.Tensor | None = None) -> torch.Tensor | list[torch.Tensor]:
            stream, parts = _floats(x), None if update is None else as_parts(update).contiguous()
            unrounded = torch.empty_like(stream) if keeps_unrounded else None
            added, normed = add_norm(stream, parts, weights, dtype, weighing, unrounded)
            values = [value for value in (None if parts is None else added, normed, unrounded) if value is not None]
            return values if len(values) > 1 else normed

        return Launch(launch, inputs, results)

    def _sum_ranks(self, op: ops.SumRanks, group: Group) -> Launch:
        """Gathers the ranks' results as the parts of one value, so the next kernel adds them, in the ranks' order."""
        # bfloat16 halves the traffic. float16 would too, but an MLP's result can overflow it.
        sent = torch.bfloat16 if self._dtype == torch.bfloat16 else torch.float32

        def launch(_: Pass, parts: torch.Tensor) -> torch.Tensor:
            is_ready = len(parts) == 1 and parts.dtype == sent and parts.is_contiguous()
            return group.gather(parts[0] if is_ready else add_up(parts, parts.new_empty(parts.shape[1:], dtype=sent)))

        return _on_parts(op, launch)

    def _attention(self, op: ops.Attention) -> Launch:
        rope, sinks = self._optional(op.rope), self._optional(op.sinks)
        norms = op.norms and op.norms._replace(query=self._place(op.norms.query), key=self._place(op.norms.key))
        plane, shares, only_stores = op.plane, op.shares, not op.heads.queries
        scale, window, causal, cap = op.scale, op.window, op.causal, op.cap

        def launch(p: Pass, qkv: torch.Tensor) -> torch.Tensor:
            queries = store(qkv, p.planes[plane], p.layouts[plane], rope, norms, only_queries=shares)
            if only_stores:
                return queries
            narrowed = ops.narrowed(window, p.narrowing)
            return attend(queries, p.planes[plane], p.layouts[plane], scale, narrowed, causal, cap, sinks)

        return _on_parts(op, launch)

    def _norm_weights(self, op: ops.Norm) -> NormWeights:
        return NormWeights(self._place(op.weight), op.epsilon, self._optional(op.bias))

    def _optional(self, constant: torch.Tensor | None) -> torch.Tensor | None:
        return None if constant is None else self._place(constant)

    def _needs_float32(self, op: ops.Operation) -> bool:
        """Whether it is a product with float32 matrices in a 16-bit program, as a router is."""
        types = {matrix.dtype for matrix in op.matrices} if isinstance(op, ops.Linear) else set()
        return torch.float32 in types and self._dtype != torch.float32

    def _rounds_its_input(self, op: ops.Operation) -> bool:
        """Whether it begins by rounding to the program's type, so that the kernel before it may as well."""
        return isinstance(op, ops.Linear | ops.Experts | ops.Wanted) and not self._needs_float32(op)


def _on_parts(op: ops.Operation, function: Callable[..., torch.Tensor]) -> Launch:
    """The launch of a `function` that takes the pass, and each input as parts."""
    return Launch(lambda p, *inputs: function(p, *map(as_parts, inputs)), op.inputs, [op])


def _only_weighs(update: ops.Operation, norm: ops.Norm) -> bool:
    """Whether `add_norm` can apply `update` to the parts that it adds, on the way to `norm`."""
    if isinstance(update, ops.Norm):
        return update.bias is None and update.groups == 1 and update.epsilon == norm.epsilon
    return isinstance(update, ops.Scale)


def as_parts(value: torch.Tensor) -> torch.Tensor:
    return value if value.ndim == 3 else value[None]


def summed(value: torch.Tensor) -> torch.Tensor:
    return add_up(value) if value.ndim == 3 else value


def _floats(value: torch.Tensor) -> torch.Tensor:
    return summed(value).float().contiguous()
