"""What lets transformers' own model compute with weights that it cannot load, and round where the kernels do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from foredraft.models.weights.matrix import Matrix, QuantizedMatrix
from foredraft.models.weights.quantized import GROUP
from foredraft.models.weights.tensors import Tensors


class StandIn(torch.nn.Parameter):
    """An empty parameter in the place of a matrix, which is never in memory whole."""

    parts: list[Matrix]  # Its rows, one part under another. Most have only one.
    second_half: torch.Tensor | None  # For an expert's matrix: which of its rows are of the batch's second half.

    @classmethod
    def of(cls, parts: Sequence[Matrix], second_half: torch.Tensor | None = None) -> "StandIn":
        parameter = cls(torch.empty(0), requires_grad=False)
        parameter.second_half = second_half
        parameter.parts = [
            part.served_in(torch.float32) if isinstance(part, QuantizedMatrix) else part for part in parts
        ]
        return parameter


class Substitution(TorchFunctionMode):
    """While it is active, a product with a `StandIn` reads the matrix a piece at a time.

    It also rounds the batch's second half as the CPU's kernels would: the inputs of integer products if
    `int8_inputs`, and keys and values if `float16_cache`. So one reading of the weights gives both results.
    """

    def __init__(self, arithmetic: torch.dtype, int8_inputs: bool = False, float16_cache: bool = False) -> None:
        super().__init__()
        self._arithmetic, self._int8_inputs, self._float16_cache = arithmetic, int8_inputs, float16_cache

    def __torch_function__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is F.embedding and isinstance(args[1], StandIn):
            return self._look_up(args[0], args[1].parts[0])
        if function is F.linear and isinstance(args[1], StandIn):
            return self._multiply(args[0], args[1], bias=args[2])
        if function is torch.addmm and isinstance(args[2], StandIn):  # GPT-2's.
            return self._multiply(args[1], args[2], bias=args[0])
        if function is torch.matmul and self._float16_cache and args[1].ndim == 4:  # Attention's two products.
            args = (args[0], _round_second_half(args[1], _to_float16))
        return function(*args, **kwargs or {})

    def _look_up(self, ids: torch.Tensor, table: Matrix) -> torch.Tensor:
        rows = torch.cat([table.rows(range(row, row + 1)).dense() for row in ids.flatten().tolist()])
        return rows.to(ids.device, self._arithmetic).unflatten(0, ids.shape)

    def _multiply(self, x: torch.Tensor, weight: StandIn, bias: torch.Tensor | None) -> torch.Tensor:
        products = []
        for part in weight.parts:
            is_rounded = self._int8_inputs and _has_integer_levels(part)
            inputs = _round_second_half(x, _to_int8, weight.second_half) if is_rounded else x
            products += [F.linear(inputs, piece.dense().to(x.device, x.dtype)) for _, piece in part.pieces()]
        product = torch.cat(products, -1)
        return product if bias is None else product + bias


def holds_experts(module: Any) -> bool:
    """Whether this is a layer's experts. transformers describes the layout of every such module in the same words."""
    return hasattr(module, "is_concatenated")


def replace_experts(module: Any, path: str, tensors: Tensors) -> None:
    """Has transformers' module of a layer's experts read one matrix at a time, and never hold their stacks.

    Its router, its activation and what it says of its own layout stay transformers'.
    """
    up = "gate_up_proj" if module.has_gate else "up_proj"
    for stack in (up, "down_proj"):
        delattr(module, stack)

    def multiply(stack: str, expert: int, x: torch.Tensor, second_half: torch.Tensor) -> torch.Tensor:
        matrices = _expert_matrices(tensors, path, stack, expert, module.is_transposed)
        products = [F.linear(x, StandIn.of([matrix], second_half), None) for matrix in matrices]
        product = torch.stack(products, 1 if module.is_concatenated else 2).flatten(1)
        return product + getattr(module, f"{stack}_bias")[expert] if module.has_bias else product

    def forward(x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        mixed = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            second_half = rows >= len(x) // 2
            raised = multiply(up, expert, x[rows], second_half)
            activated = module._apply_gate(raised) if module.has_gate else module.act_fn(raised)
            mixed[rows] += multiply("down_proj", expert, activated, second_half) * weights[rows, places, None]
        return mixed

    module.forward = forward


def _expert_matrices(tensors: Tensors, path: str, stack: str, expert: int, is_transposed: bool) -> list[Matrix]:
    """An expert's matrix in a stack of transformers'. If they are stored one by one, gate and up are two."""
    if isinstance(stored := tensors.peek(f"{path}.{stack}"), torch.Tensor):
        return [tensors.served(stack, stored[expert].T if is_transposed else stored[expert])]
    modules = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    return [matrix for module in modules for matrix in tensors.peek_matrix(f"{path}.{expert}.{module}.weight")]


def _has_integer_levels(matrix: Matrix) -> bool:
    """Whether the CPU's kernels round this matrix's inputs to 8 bits. They do not for floats, FP8 included."""
    return isinstance(matrix, QuantizedMatrix) and not matrix.rows(range(1)).read().codebook.is_e4m3


def _round_second_half(
    x: torch.Tensor, rounding: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor | None = None
) -> torch.Tensor:
    """Rounds the rows of the batch's second half.

    If `x` is not the whole batch, `rows` says which of its rows are of the second half.
    """
    if rows is not None:
        return torch.where(rows[:, None], rounding(x), x)
    first, second = x.chunk(2)
    return torch.cat([first, rounding(second)])


def _to_float16(x: torch.Tensor) -> torch.Tensor:
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest).half().float()


def _to_int8(x: torch.Tensor) -> torch.Tensor:
    groups = F.pad(x, (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    units = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / units).round() * units).flatten(-2)[..., : x.shape[-1]]
