"""What happens to a row between two matrix products: adding up its parts, the residual stream, norms, activations.

*Parts* are [parts, rows, width], and stand for their sum. They are contiguous, or some columns of a tensor that is.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.models.backends.activations import Activation
from foredraft.models.backends.gpu.activations import activate, activate_gated, soft_cap
from foredraft.models.backends.gpu.early_launch import await_previous_kernel, early_launch

_VALUES = 2048  # How many a program takes, unless one row is wider and has to be summed.


class NormWeights(NamedTuple):
    """RMS norm, or layer norm if it has a bias."""

    weight: torch.Tensor  # float32
    epsilon: float
    bias: torch.Tensor | None = None


class UpdateWeights(NamedTuple):
    """What a sublayer's result is multiplied by before it joins the stream."""

    gains: torch.Tensor  # float32
    normed: bool  # Whether it is first divided by its RMS, with the epsilon of the norm that follows.


def add_up(parts: torch.Tensor, out: torch.Tensor | None = None, cap: float = 0.0) -> torch.Tensor:
    """The float32 sum of [parts, rows, width], softly bounded by `cap`, in the width and type of `out`."""
    out = parts.new_empty(parts.shape[1:], dtype=torch.float32) if out is None else out
    grid, tile = tiling(*out.shape)
    _add_up[grid](parts, out, len(out), parts.stride(1), out.shape[1], cap or None, len(parts), *tile)
    return out


def add_norm(
    stream: torch.Tensor,
    parts: torch.Tensor | None,
    norm: NormWeights,
    dtype: torch.dtype,
    update: UpdateWeights | None = None,
    unrounded: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 `stream` plus the sum of contiguous `parts`, weighed by `update`; and the norm of that, in `dtype`.

    The norm is also written to `unrounded`, which is float32.
    """
    rows, width = stream.shape
    added, normed = stream if parts is None else torch.empty_like(stream), torch.empty_like(stream, dtype=dtype)
    columns = triton.next_power_of_2(width)
    height = max(_VALUES // columns, 1)
    _add_norm[(triton.cdiv(rows, height),)](
        stream, parts, update and update.gains, norm.weight, norm.bias, added, normed, unrounded,
        rows, width, norm.epsilon, 0 if parts is None else len(parts), bool(update and update.normed), height, columns,
        num_warps=min(max(columns // 256, 8), 16), **early_launch(stream.device),
    )  # fmt: skip
    return added, normed


def norm_groups(parts: torch.Tensor, norm: NormWeights, groups: int, dtype: torch.dtype) -> torch.Tensor:
    """The RMS norm of each of so many equal runs of columns, in `dtype`."""
    count, rows, width = parts.shape
    out = parts.new_empty((rows, width), dtype=dtype)
    columns = triton.next_power_of_2(width // groups)
    height = max(_VALUES // columns, 1)
    _norm_groups[(triton.cdiv(rows * groups, height),)](
        parts, norm.weight, out, rows, parts.stride(1), norm.epsilon, count, groups, width // groups, height, columns,
        num_warps=8, enable_fp_fusion=False, **early_launch(parts.device),
    )  # fmt: skip
    return out


def apply_gates(
    gates: torch.Tensor, units: torch.Tensor | None, activation: Activation, dtype: torch.dtype
) -> torch.Tensor:
    """activation(gates), times any units, in `dtype`. Both are parts, and one column of gates serves all units."""
    _, rows, width = gates.shape if units is None else units.shape
    out = gates.new_empty((rows, width), dtype=dtype)
    unit_parts, unit_stride = (0, 0) if units is None else (len(units), units.stride(1))
    grid, tile = tiling(rows, width)
    _apply_gates[grid](
        gates, units, out, rows, width, gates.stride(1), unit_stride,
        activation, len(gates), unit_parts, gates.shape[2] < width, *tile, num_warps=8, **early_launch(out.device),
    )  # fmt: skip
    return out


def activate_parts(parts: torch.Tensor, activation: Activation, gated: bool, dtype: torch.dtype) -> torch.Tensor:
    """What `Activate` computes, where the product before it could not."""
    gates, units = parts.chunk(2, 2) if gated else (parts, None)
    return apply_gates(gates, units, activation, dtype)


def gather_columns(x: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """x[:, sources], with 0 where the source is negative."""
    (rows, width), columns = x.shape, len(sources)
    out = x.new_empty((rows, columns))
    _gather_columns[(triton.cdiv(rows * columns, _VALUES),)](x, sources, out, rows, width, columns, _VALUES)
    return out


def tiling(rows: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid of a kernel that takes each value for itself, and the rows and columns of one program."""
    columns = min(triton.next_power_of_2(width), _VALUES)
    height = _VALUES // columns
    return (triton.cdiv(rows, height), triton.cdiv(width, columns)), (height, columns)


@triton.jit
def load_sum(first, stride, mask, PARTS: tl.constexpr):
    total = tl.load(first, mask, 0.0).to(tl.float32)
    for _ in tl.static_range(1, PARTS):
        first += stride
        total += tl.load(first, mask, 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["rows"])
def _add_up(parts, out, rows, stride, width, cap, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (row < rows) & (column < width)
    total = load_sum(parts + row * stride + column, rows * stride, mask, PARTS)
    if cap is not None:
        total = soft_cap(total, cap)
    tl.store(out + row * width + column, total.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    stream, parts, gains, weight, bias, added, out, unrounded, rows, width, epsilon,
    PARTS: tl.constexpr, NORMED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(EARLY)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place, inside = row * width + column, column < width
    mask = (row < rows) & inside
    x = tl.load(stream + place, mask, 0.0)
    if parts is not None:
        update = load_sum(parts + place, rows * width, mask, PARTS)
        if NORMED:
            update *= tl.rsqrt(tl.sum(update * update, 1) / width + epsilon)[:, None]
        if gains is not None:
            update *= tl.load(gains + column, inside, 0.0)
        x += update
        tl.store(added + place, x, mask)
    if bias is not None:
        x = tl.where(inside, x - (tl.sum(x, 1) / width)[:, None], 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, 1) / width + epsilon)[:, None] * tl.load(weight + column, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + column, inside, 0.0)
    tl.store(out + place, x.to(out.dtype.element_ty), mask)
    if unrounded is not None:
        tl.store(unrounded + place, x, mask)


@triton.jit(do_not_specialize=["rows"])
def _norm_groups(
    parts, weight, out, rows, stride, epsilon,
    PARTS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, RUNS: tl.constexpr, COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """A run is one group of one row."""
    await_previous_kernel(EARLY)
    run, within = (tl.program_id(0) * RUNS + tl.arange(0, RUNS))[:, None], tl.arange(0, COLUMNS)[None, :]
    column = run % GROUPS * SIZE + within
    mask = (run < rows * GROUPS) & (within < SIZE)
    x = load_sum(parts + run // GROUPS * stride + column, rows * stride, mask, PARTS)
    x = x * tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None] * tl.load(weight + column, mask, 0.0)
    tl.store(out + run * SIZE + within, x.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def _apply_gates(
    gates, units, out, rows, width, gate_stride, unit_stride,
    FUNCTION: tl.constexpr, GATE_PARTS: tl.constexpr, UNIT_PARTS: tl.constexpr, ONE_GATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(EARLY)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (row < rows) & (column < width)
    if ONE_GATE:
        gate = load_sum(gates + row * gate_stride, rows * gate_stride, row < rows, GATE_PARTS)
    else:
        gate = load_sum(gates + row * gate_stride + column, rows * gate_stride, mask, GATE_PARTS)
    if units is None:
        result = activate(gate, FUNCTION)
    else:
        unit = load_sum(units + row * unit_stride + column, rows * unit_stride, mask, UNIT_PARTS)
        result = activate_gated(gate, unit, FUNCTION)
    tl.store(out + row * width + column, result.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def _gather_columns(x, sources, out, rows, width, columns, VALUES: tl.constexpr):
    place = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    mask = place < rows * columns
    source = tl.load(sources + place % columns, mask, -1)
    tl.store(out + place, tl.load(x + place // columns * width + source, source >= 0, 0.0), mask)
