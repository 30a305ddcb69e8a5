"""From a program's operations to launches. Neighbours are fused, so that a layer of Llama is nine kernels.

A value is [rows, width]. That of a matrix product, or of a sum over the ranks, is [parts, rows, width], which the next
kernel adds up as it reads. The residual stream, all sums and the logits are float32. What a matrix product reads has
the weights' type.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from foredraft.models.backends.gpu.attention import attend
from foredraft.models.backends.gpu.cache import store
from foredraft.models.backends.gpu.embedding import look_up
from foredraft.models.backends.gpu.layout import Layout
from foredraft.models.backends.gpu.linear import LinearWeights, interleave, vendor_parts
from foredraft.models.backends.gpu.placement import Placement
from foredraft.models.backends.gpu.rowwise import NormWeights, UpdateWeights, add_norm, add_up, apply_gates
from foredraft.models.backends.launches import Launch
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
    narrowing: int  # How many positions are taken off each sliding window.


class Lowering:
    def __init__(self, device: torch.device, dtype: torch.dtype, multiply: Multiply, group: Group | None) -> None:
        self._device, self._dtype, self._multiply, self._group = device, dtype, multiply, group
        self._matrices = Placement(device, keeps_packed=multiply is not vendor_parts)
        self._place = cache(lambda constant: constant.to(device))  # What several operations share is placed once.

    def lower(self, operations: Sequence[ops.Operation]) -> list[Launch]:
        """The launches that compute `operations`. They keep no reference to them, apart from their own fields."""
        read_by = readers(operations)
        launches: dict[ops.Operation, Launch] = {}  # By the operation that each begins with.
        fused: set[ops.Operation] = set()
        for op in operations:
            norm = next((reader for reader in read_by[op] if isinstance(reader, ops.Norm)), None)
            if isinstance(op, ops.Linear) and [type(reader) for reader in read_by[op]] == [ops.Activate]:
                launches[op] = self._linear(op, *read_by[op])  # type: ignore[arg-type]
            elif isinstance(op, ops.Add) and norm:
                update = op.inputs[1]
                absorbs_update = update in launches and read_by[update] == [op] and _only_weighs(update, norm)
                if absorbs_update:
                    del launches[update]
                launches[op] = self._add_norm(op, norm, absorbs_update)
            elif op not in fused:
                launches[op] = self._alone(op, read_by[op])
            fused.update(launches[op].results if op in launches else ())
        return list(launches.values())

    def _alone(self, op: ops.Operation, its_readers: Sequence[ops.Operation]) -> Launch:
        match op:
            case ops.Embed(by_position=by_position, width=width):
                (table,) = self._matrices.stacks([op.table])
                return Launch(lambda p: look_up(table, p.positions if by_position else p.tokens, width), [], [op])
            case ops.Linear():
                return self._linear(op)
            case ops.Attention():
                return self._attention(op)
            case ops.Norm():
                feeds_product = any(isinstance(reader, ops.Linear | ops.Wanted) for reader in its_readers)
                norm, dtype = self._norm_weights(op), self._dtype if feeds_product else torch.float32
                return Launch(lambda _, x: add_norm(_floats(x), None, norm, dtype)[1], op.inputs, [op])
            case ops.SoftCap(cap=cap):
                return Launch(lambda _, x: add_up(as_parts(x), cap=cap), op.inputs, [op])
            case ops.SumRanks() if self._group:
                return self._sum_ranks(op, self._group)
        # The rest move or combine single values, which torch does alike for a row in any batch.
        function = torch_function(op, self._place, self._group)
        return Launch(lambda p, *inputs: function(p, *map(_floats, inputs)), op.inputs, [op])

    def _linear(self, op: ops.Linear, activate: ops.Activate | None = None) -> Launch:
        multiply, dtype = self._multiply, self._dtype
        bias = None if op.bias is None else op.bias.to(self._device, dtype)
        if activate is None:
            plain = LinearWeights(self._matrices.stacks(op.matrices), bias)
            return Launch(lambda _, x: multiply(summed(x), plain), op.inputs, [op])
        activation = ops.SLOPE_AND_CURVE[activate.function]
        if not activate.gated:
            fused = LinearWeights(self._matrices.stacks(op.matrices), bias, activation)
        elif pairs := self._matrices.interleaved(op.matrices):
            fused = LinearWeights((pairs,), None if bias is None else interleave(*bias.chunk(2)), activation, True)
        else:
            apart = LinearWeights(self._matrices.stacks(op.matrices), bias)
            return Launch(
                lambda _, x: apply_gates(multiply(summed(x), apart), activation, dtype), op.inputs, [activate]
            )
        return Launch(lambda _, x: multiply(summed(x), fused)[0], op.inputs, [activate])

    def _add_norm(self, add: ops.Add, norm: ops.Norm, absorbs_update: bool) -> Launch:
        (stream, update), weights, dtype = add.inputs, self._norm_weights(norm), self._dtype
        weighing = None
        if absorbs_update:
            gains = update.weight if isinstance(update, ops.Norm) else update.factors  # type: ignore[attr-defined]
            weighing, update = UpdateWeights(self._place(gains), normed=isinstance(update, ops.Norm)), update.inputs[0]

        def launch(_: Pass, x: torch.Tensor, parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return add_norm(_floats(x), as_parts(parts), weights, dtype, weighing)

        return Launch(launch, [stream, update], [add, norm])

    def _sum_ranks(self, op: ops.SumRanks, group: Group) -> Launch:
        """Gathers the ranks' results as the parts of one value, so the next kernel adds them, in the ranks' order."""
        # bfloat16 halves the traffic. float16 would too, but an MLP's result can overflow it.
        sent = torch.bfloat16 if self._dtype == torch.bfloat16 else torch.float32

        def launch(_: Pass, parts: torch.Tensor) -> torch.Tensor:
            is_ready = len(parts) == 1 and parts.dtype == sent
            return group.gather(parts[0] if is_ready else add_up(parts, parts.new_empty(parts.shape[1:], dtype=sent)))

        return Launch(launch, op.inputs, [op])

    def _attention(self, op: ops.Attention) -> Launch:
        rope = None if op.rope is None else self._place(op.rope)
        norms = op.norms and op.norms._replace(query=self._place(op.norms.query), key=self._place(op.norms.key))
        plane, only_stores = op.plane, not op.heads.queries
        scale, window, causal, cap = op.scale, op.window, op.causal, op.cap

        def launch(p: Pass, qkv: torch.Tensor) -> torch.Tensor:
            queries = store(as_parts(qkv), p.planes[plane], p.layout, rope, norms)
            if only_stores:
                return queries
            return attend(queries, p.planes[plane], p.layout, scale, ops.narrowed(window, p.narrowing), causal, cap)

        return Launch(launch, op.inputs, [op])

    def _norm_weights(self, op: ops.Norm) -> NormWeights:
        return NormWeights(self._place(op.weight), op.epsilon, None if op.bias is None else self._place(op.bias))


def _only_weighs(update: ops.Operation, norm: ops.Norm) -> bool:
    """Whether `add_norm` can apply `update` to the parts that it adds, on the way to `norm`."""
    is_rms_norm = isinstance(update, ops.Norm) and update.bias is None and update.epsilon == norm.epsilon
    return isinstance(update, ops.Scale) or is_rms_norm


def as_parts(value: torch.Tensor) -> torch.Tensor:
    return value if value.ndim == 3 else value.contiguous()[None]


def summed(value: torch.Tensor) -> torch.Tensor:
    return add_up(value) if value.ndim == 3 else value


def _floats(value: torch.Tensor) -> torch.Tensor:
    return summed(value).float().contiguous()
