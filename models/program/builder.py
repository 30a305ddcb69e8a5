"""What a family calls to record its program."""

import torch

from foredraft.models.program import operations as ops
from foredraft.models.program.operations import HeadNorms, Heads, Operation
from foredraft.models.program.program import Program
from foredraft.models.runner import Shape
from foredraft.models.weights.matrix import Matrix
from foredraft.models.weights.tensors import Weights

Projection = tuple[Weights, int]  # A module with a `weight`, and how many outputs its config says that it has.


class Builder:
    """Each method records an operation and returns it, to be the input of later ones. Nothing is computed."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        self.shape, self._dtype = shape, dtype
        self._operations: list[Operation] = []
        self._layer_outputs: list[Operation] = []

    def finish(self, layers: int | None = None) -> Program:
        """The program, whose output is what was recorded last. That of a target says how many `layers` it has."""
        narrowings = sum(isinstance(operation, ops.Wanted) for operation in self._operations)
        if layers is not None and (narrowings, len(self._layer_outputs)) != (1, layers):
            raise ValueError(f"a family must call `wanted` once, and `mark` for each of its {layers} layers")
        return Program(self.shape, self._dtype, tuple(self._operations), tuple(self._layer_outputs))

    def mark(self, x: Operation) -> None:
        """Says that `x` is the output of the next layer, which a drafter may tap."""
        self._layer_outputs.append(x)

    def embed(self, table: Matrix, by_position: bool = False) -> Operation:
        return self._record(ops.Embed((), table.inputs, table, by_position))

    def input(self, width: int) -> Operation:
        return self._record(ops.Input((), width))

    def rms_norm(self, x: Operation, w: Weights, epsilon: float, offset: float = 0.0) -> Operation:
        """RMS norm, by the module's weight plus `offset`."""
        return self._record(ops.Norm((x,), x.width, w.weight.floats(x.width) + offset, None, epsilon))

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

    def add(self, x: Operation, y: Operation) -> Operation:
        return self._record(ops.Add((x, y), x.width))

    def scale(self, x: Operation, factor: float | torch.Tensor) -> Operation:
        """`x` times a number, or times one for each column. A factor of 1 records nothing."""
        factors = torch.as_tensor(factor, dtype=torch.float32).expand(x.width).contiguous()
        return x if (factors == 1).all() else self._record(ops.Scale((x,), x.width, factors))

    def soft_cap(self, x: Operation, cap: float | None) -> Operation:
        """With no cap it records nothing."""
        return self._record(ops.SoftCap((x,), x.width, cap)) if cap else x

    def slice(self, x: Operation, start: int, width: int) -> Operation:
        return self._record(ops.Slice((x,), width, start))

    def concat(self, *parts: Operation) -> Operation:
        return self._record(ops.Concat(parts, sum(part.width for part in parts)))

    def wanted(self, x: Operation) -> Operation:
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
    ) -> Operation:
        """Attention over a plane of the cache that is its own. The scale is 1 / sqrt(head size) unless it is given."""
        plane = sum(isinstance(operation, ops.Attention) for operation in self._operations)
        scale = heads.size**-0.5 if scale is None else scale
        width = heads.queries * heads.size
        return self._record(ops.Attention((qkv,), width, heads, plane, scale, rope, norms, window, causal, cap))

    def segment_conv(self, x: Operation, adjustments: Operation, base: torch.Tensor) -> Operation:
        return self._record(ops.SegmentConv((x, adjustments), x.width, base))

    def top_k(self, x: Operation, count: int) -> Operation:
        return self._record(ops.TopK((x,), 2 * count))

    def _record(self, operation: Operation) -> Operation:
        self._operations.append(operation)
        return operation
