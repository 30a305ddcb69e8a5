"""What happens to a row between two matrix products: adding up its parts, the residual stream, norms, activations."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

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
    count, rows, stride = parts.shape
    out = parts.new_empty((rows, stride), dtype=torch.float32) if out is None else out
    width = out.shape[1]
    columns = min(triton.next_power_of_2(width), _VALUES)
    grid = (triton.cdiv(rows, _VALUES // columns), triton.cdiv(width, columns))
    _add_up[grid](parts, out, rows, stride, width, cap or None, count, _VALUES // columns, columns)
    return out


def add_norm(
    stream: torch.Tensor,
    parts: torch.Tensor | None,
    norm: NormWeights,
    dtype: torch.dtype,
    update: UpdateWeights | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 `stream` plus the sum of `parts`, weighed by `update`; and the norm of that, in `dtype`."""
    rows, width = stream.shape
    added, normed = stream if parts is None else torch.empty_like(stream), torch.empty_like(stream, dtype=dtype)
    columns = triton.next_power_of_2(width)
    height = max(_VALUES // columns, 1)
    _add_norm[(triton.cdiv(rows, height),)](
        stream, parts, update and update.gains, norm.weight, norm.bias, added, normed, rows, width, norm.epsilon,
        0 if parts is None else len(parts), bool(update and update.normed), height, columns,
        num_warps=min(max(columns // 256, 8), 16), **early_launch(stream.device),
    )  # fmt: skip
    return added, normed


def apply_gates(parts: torch.Tensor, activation: tuple[float, float], dtype: torch.dtype) -> torch.Tensor:
    """activation(gate) * unit in `dtype`, from the parts of [gates | units], where the product could not do it."""
    count, rows, units = *parts.shape[:2], parts.shape[2] // 2
    out = parts.new_empty((rows, units), dtype=dtype)
    _apply_gates[(triton.cdiv(rows * units, _VALUES),)](parts, out, rows, units, *activation, count, _VALUES)
    return out


def gather_columns(x: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """x[:, sources], with 0 where the source is negative."""
    (rows, width), columns = x.shape, len(sources)
    out = x.new_empty((rows, columns))
    _gather_columns[(triton.cdiv(rows * columns, _VALUES),)](x, sources, out, rows, width, columns, _VALUES)
    return out


@triton.jit
def activation_of(x, slope, curve):
    """The function that a value of SLOPE_AND_CURVE describes."""
    return x / (1 + tl.exp(-x * (slope + curve * x * x)))


@triton.jit
def soft_cap(x, cap):
    """cap * tanh(x / cap)."""
    return cap * (2 / (1 + tl.exp(-2 * x / cap)) - 1)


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
    stream, parts, gains, weight, bias, added, out, rows, width, epsilon,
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


@triton.jit(do_not_specialize=["rows"])
def _apply_gates(parts, out, rows, units, slope, curve, PARTS: tl.constexpr, VALUES: tl.constexpr):
    place = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    gates, mask = parts + place + place // units * units, place < rows * units
    gate = load_sum(gates, 2 * rows * units, mask, PARTS)
    unit = load_sum(gates + units, 2 * rows * units, mask, PARTS)
    tl.store(out + place, (activation_of(gate, slope, curve) * unit).to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def _gather_columns(x, sources, out, rows, width, columns, VALUES: tl.constexpr):
    place = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    mask = place < rows * columns
    source = tl.load(sources + place % columns, mask, -1)
    tl.store(out + place, tl.load(x + place // columns * width + source, source >= 0, 0.0), mask)
