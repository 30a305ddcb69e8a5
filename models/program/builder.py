"""What a family calls to record its program."""

import math
from collections.abc import Sequence

import torch

from foredraft.models.program import operations as ops
from foredraft.models.program.operations import Clamp, Expert, HeadNorms, Heads, Operation, Routing, ScanHeads
from foredraft.models.program.program import Program
from foredraft.models.program.rotations import Rotations
from foredraft.models.runner import Shape
from foredraft.models.weights.matrix import FloatMatrix, Matrix
from foredraft.models.weights.tensors import Weights

Projection = tuple[Weights, int]  # A module with a `weight`, and how many outputs its config says that it has.


class Builder:
    """Records a program. Each method adds an operation and returns it, to be the input of later ones."""

    def __init__(self, shape: Shape, dtype: torch.dtype, portable: bool = True) -> None:
        """Unless it is `portable`, the RoPE tables are left to torch's math library."""
        self.shape, self._dtype, self.portable = shape, dtype, portable
        self._rotations: list[Rotations] = []
        self._operations: list[Operation] = []
        self._layer_outputs: list[Operation] = []

    def finish(self, layers: int | None = None) -> Program:
        """The program, whose output is what was recorded last. That of a target says how many `layers` it has."""
        narrowings = sum(isinstance(operation, ops.Wanted) for operation in self._operations)
        if layers is not None and (narrowings, len(self._layer_outputs)) != (1, layers):
            raise ValueError(f"a family must call `wanted` once, and `mark` for each of its {layers} layers")
        operations, layer_outputs = tuple(self._operations), tuple(self._layer_outputs)
        return Program(self.shape, self._dtype, operations, layer_outputs, rotations=tuple(self._rotations))

    def rope_table(self, frequencies: torch.Tensor, gain: float) -> torch.Tensor:
        """float32 [position, cosine or sine, pairs], for the whole context."""
        self._rotations.append(Rotations(frequencies, gain, self.portable))
        return self._rotations[-1].table(self.shape.context_length)

    def mark(self, x: Operation) -> None:
        """Says that `x` is the output of the next layer, which a drafter may tap."""
        self._layer_outputs.append(x)

    def embed(self, table: Matrix, by_position: bool = False) -> Operation:
        return self._record(ops.Embed((), table.inputs, table, by_position))

    def input(self, width: int) -> Operation:
        return self._record(ops.Input((), width))

    def rms_norm(self, x: Operation, w: Weights, epsilon: float, offset: float = 0.0) -> Operation:
        """RMS norm, by the module's weight plus `offset`."""
        return self.normalize(x, w.weight.floats(x.width) + offset, epsilon)

    def normalize(self, x: Operation, weight: torch.Tensor, epsilon: float) -> Operation:
        """RMS norm of each run of `weight.shape[-1]` columns. The weight is for one such run, or is [runs, columns]."""
        groups = x.width // weight.shape[-1]
        return self._record(ops.Norm((x,), x.width, weight.expand(groups, -1).flatten(), None, epsilon, groups))

    def layer_norm(self, x: Operation, w: Weights, epsilon: float) -> Operation:
        return self._record(ops.Norm((x,), x.width, w.weight.floats(x.width), w.bias.floats(x.width), epsilon))

    def linear(self, x: Operation, *projections: Projection, bias: bool = False, transposed: bool = False) -> Operation:
        """The projections of `x`, side by side."""
        matrices = [w.weight.matrix(outputs, x.width, transposed) for w, outputs in projections]
        biases = torch.cat([w.bias.floats(outputs) for w, outputs in projections]) if bias else None
        return self.multiply(x, *matrices, bias=biases)

    def multiply(self, x: Operation, *matrices: Matrix, bias: torch.Tensor | None = None) -> Operation:
        """As `linear`, for matrices that are at hand already."""
        return self._record(ops.Linear((x,), sum(matrix.outputs for matrix in matrices), matrices, bias))

    def activate(self, x: Operation, function: str, gated: bool = False) -> Operation:
        return self._record(ops.Activate((x,), x.width // 2 if gated else x.width, function, gated))

    def gate(self, x: Operation, gates: Operation, function: str = "linear") -> Operation:
        """`x` times function(gates)."""
        return self._record(ops.Gate((x, gates), x.width, function))

    def add(self, x: Operation, y: Operation) -> Operation:
        return self._record(ops.Add((x, y), x.width))

    def scale(self, x: Operation, factor: float | torch.Tensor) -> Operation:
        """`x` times a number, or times one for each column. A factor of 1 records nothing."""
        factors = torch.as_tensor(factor, dtype=torch.float32).expand(x.width).contiguous()
        return x if (factors == 1).all() else self._record(ops.Scale((x,), x.width, factors))

    def soft_cap(self, x: Operation, cap: float | None) -> Operation:
        """cap * tanh(x / cap). With no cap it records nothing."""
        return self._record(ops.SoftCap((x,), x.width, cap)) if cap else x

    def slice(self, x: Operation, start: int, width: int) -> Operation:
        return self._record(ops.Slice((x,), width, start))

    def concat(self, *parts: Operation) -> Operation:
        return self._record(ops.Concat(parts, sum(part.width for part in parts)))

    def wanted(self, x: Operation) -> Operation:
        """Narrows to the rows whose logits the batch asks for."""
        return self._record(ops.Wanted((x,), x.width))

    def attention(
        self,
        qkv: Operation,
        heads: Heads,
        *,
        rope: torch.Tensor | None,
        scale: float | None = None,
        norms: HeadNorms | None = None,
        window: int | None = None,
        causal: bool = True,
        cap: float | None = None,
        sinks: torch.Tensor | None = None,
        sharing: Operation | None = None,
    ) -> Operation:
        """Attention over a plane of the cache that is its own, or that of the earlier attention `sharing`.

        The scale is 1 / sqrt(head size) unless it is given.
        """
        shares = sharing is not None
        planes = sum(isinstance(operation, ops.Attention) and not operation.shares for operation in self._operations)
        plane = sharing.plane if isinstance(sharing, ops.Attention) else planes
        scale = heads.size**-0.5 if scale is None else scale
        options = (rope, norms, window, causal, cap, sinks, shares)
        return self._record(ops.Attention((qkv,), heads.queries * heads.size, heads, plane, scale, *options))

    def route(
        self, x: Operation, router: torch.Tensor, routing: Routing, bias: torch.Tensor | None = None
    ) -> Operation:
        """A row's experts, by float32 [experts, width] weights. They keep that type, as a near tie decides much."""
        logits = self.multiply(x, FloatMatrix(router, torch.float32), bias=bias)
        return self._record(ops.Route((logits,), 2 * routing.top_k, routing))

    def experts(
        self, x: Operation, route: Operation, experts: Sequence[Expert], function: str | Clamp, gated: bool = True
    ) -> Operation:
        return self._record(ops.Experts((x, route), experts[0].down.outputs, tuple(experts), function, gated))

    def conv(
        self, x: Operation, weight: torch.Tensor, bias: torch.Tensor | None, function: str = "linear"
    ) -> Operation:
        """A causal convolution of each column. `weight` is [width, taps], as torch's Conv1d has it."""
        return self._record(ops.Conv((x,), x.width, self._next_state_plane(), weight.T.contiguous(), bias, function))

    def scan(
        self,
        qkv: Operation,
        steps: Operation,
        heads: ScanHeads,
        *,
        delta_rule: bool,
        rates: torch.Tensor,
        step_bias: torch.Tensor,
        skip: torch.Tensor | None = None,
        step_limits: tuple[float, float] = (0.0, math.inf),
    ) -> Operation:
        width, options = heads.values * heads.value_size, (delta_rule, rates, step_bias, skip, step_limits)
        return self._record(ops.Scan((qkv, steps), width, self._next_state_plane(), heads, *options))

    def segment_conv(self, x: Operation, adjustments: Operation, base: torch.Tensor) -> Operation:
        return self._record(ops.SegmentConv((x, adjustments), x.width, base))

    def top_k(self, x: Operation, count: int) -> Operation:
        return self._record(ops.TopK((x,), 2 * count))

    def _next_state_plane(self) -> int:
        return sum(isinstance(operation, ops.Recurrent) for operation in self._operations)

    def _record(self, operation: Operation) -> Operation:
        self._operations.append(operation)
        return operation
