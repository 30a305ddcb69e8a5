"""Matrix products whose rows are independent of the batch.

The weights are the left operand, so that they fill the 64 rows of Hopper's matrix instruction however few the tokens.
An output is then the same chain of the same instruction in every tile; only how many are computed at once varies.
Packed weights are dequantised on their way to that instruction, and then take the same sums as dense ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from foredraft.models.backends.activations import Activation
from foredraft.models.backends.gpu.activations import activate, activate_gated
from foredraft.models.backends.gpu.early_launch import await_previous_kernel, early_launch, is_hopper_or_later
from foredraft.models.backends.gpu.packing import PackedFormat
from foredraft.models.backends.gpu.placement import Stack
from foredraft.models.backends.gpu.rowwise import gather_columns
from foredraft.models.backends.gpu.unpacking import dequantize, item
from foredraft.models.backends.torch import functions

_SPAN_BYTES = 256  # The inputs are split at multiples of this, which every tile's depth divides.
_PROGRAMS = 132  # One for each multiprocessor of an H100. It is not read off the card, because it orders the sums.
_MOST_PARTS, _LEAST_PART = 8, 256


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth_bytes: int  # Of the inputs that one step takes from each row.
    warps: int
    stages: int


# Each fits the 99 KiB of shared memory that the smallest cards since Ampere give a program.
TILES = (Tile(16, 64, 256, 4, 4), Tile(32, 64, 256, 4, 4), Tile(64, 128, 128, 4, 4), Tile(128, 128, 128, 8, 3))
# Unpacking needs registers too, so at 64 rows more warps share it.
_PACKED_TILES = (*TILES[:2], Tile(64, 128, 128, 8, 4), TILES[3])
# A step in float32 is three products, so its depth orders the sums, and it needs more registers.
_FLOAT32_TILES = (Tile(16, 64, 128, 4, 6), Tile(32, 64, 128, 4, 6))


class LinearWeights(NamedTuple):
    stacks: tuple[Stack, ...]  # If gated there is one, in which each gate's row is followed by its unit's.
    bias: torch.Tensor | None = None
    activation: Activation | None = None
    gated: bool = False


class _Operands(NamedTuple):
    """The first arguments of `_linear`. `_mixed_linear` takes a tuple of each."""

    x: torch.Tensor
    weight: torch.Tensor
    outputs: int
    inputs: int
    span: int  # The inputs of one part.
    format: PackedFormat | None


def interleave(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """The order of the rows and of the bias of a gated `LinearWeights`."""
    return torch.stack([gate, up], 1).flatten(0, 1)


def linear_parts(x: torch.Tensor, layer: LinearWeights) -> torch.Tensor:
    """[parts, rows, outputs], which the next kernel adds up as it reads them. They are float32.

    An activation's result is one part, of the weights' type.
    Few outputs would leave most of the card idle, so the inputs are split among several programs.
    """
    stacks, bias, activation, gated = layer
    dtype = stacks[0].dtype
    x = x.to(dtype).contiguous()
    (rows, inputs), outputs = x.shape, sum(stack.outputs for stack in stacks)
    parts = 1 if activation else count_parts(outputs, inputs)
    out = x.new_empty((parts, rows, outputs // (1 + gated)), dtype=dtype if activation else torch.float32)
    tile, options = choose_tile(rows, stacks)
    unit = _SPAN_BYTES // dtype.itemsize
    operands = [
        _Operands(
            x if stack.sources is None else gather_columns(x, stack.sources),
            stack.values,
            stack.outputs,
            stack.stored_inputs,
            triton.cdiv(stack.stored_inputs, parts * unit) * unit,
            stack.format,
        )
        for stack in stacks
    ]
    grid = (triton.cdiv(rows, tile.rows), sum(triton.cdiv(stack.outputs, tile.outputs) for stack in stacks), parts)
    kernel, arguments = (_linear, operands[0]) if len(stacks) == 1 else (_mixed_linear, zip(*operands, strict=True))
    kernel[grid](*arguments, bias, out, rows, out.shape[2], activation, gated, **options)
    return out


def choose_tile(rows: int, stacks: Sequence[Stack]) -> tuple[Tile, dict[str, Any]]:
    """The tile for so many rows, and the options of a launch that computes it with `multiply_tile`."""
    dtype, device = stacks[0].dtype, stacks[0].values.device
    is_wide, is_packed = dtype == torch.float32, any(stack.format for stack in stacks)
    tiles = _FLOAT32_TILES if is_wide else _PACKED_TILES if is_packed else TILES
    tile = next((tile for tile in tiles if rows <= tile.rows), tiles[-1])
    # ptxas would spill a few registers in these cases, unless it is told to use them all.
    registers = 255 if is_wide or is_packed or not is_hopper_or_later(device) else None
    sizes = {"ROWS": tile.rows, "OUTPUTS": tile.outputs, "DEPTH": tile.depth_bytes // dtype.itemsize}
    compiler = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": registers, "enable_fp_fusion": False}
    return tile, sizes | compiler | early_launch(device)


def vendor_parts(x: torch.Tensor, layer: LinearWeights) -> torch.Tensor:
    """As `linear_parts`, by cuBLAS, which picks its kernel by the number of rows. The weights must be dense."""
    (stack,) = layer.stacks
    out = F.linear(x.to(stack.dtype), stack.values, layer.bias)
    if layer.activation:
        gate = _activate_in_torch(out[:, ::2] if layer.gated else out, layer.activation)
        out = gate * out[:, 1::2] if layer.gated else gate
    return out.contiguous()[None]


def _activate_in_torch(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation.form == "smooth":
        return F.gelu(x, approximate="tanh") if activation.curve else F.silu(x)
    return functions.activation(activation.form)(x)


def count_parts(outputs: int, inputs: int) -> int:
    fitting = _PROGRAMS // triton.cdiv(outputs, TILES[0].outputs)
    return max(min(fitting, inputs // _LEAST_PART, _MOST_PARTS), 1)


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x, weight, outputs, inputs, span, FORMAT: tl.constexpr, bias, out, rows, width,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(EARLY)
    row, block, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.program_id(2)
    total = multiply_tile(x, row, row < rows, weight, block, outputs, inputs, part, span, FORMAT, OUTPUTS, DEPTH)
    total = add_bias(total, bias, block, 0, outputs, part)
    store_tile(total, out, part * rows + row, row < rows, block, 0, outputs, width, FUNCTION, GATED)


@triton.jit(do_not_specialize=["rows"])
def _mixed_linear(
    x, weight, outputs, inputs, span, FORMATS: tl.constexpr, bias, out, rows, width,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Several stacks in one launch, since a narrow one would leave the card idle. Each program works on one of them."""
    await_previous_kernel(EARLY)
    block, part, before = tl.program_id(1), tl.program_id(2), 0
    for at in tl.static_range(len(weight)):
        if (block >= 0) & (block * OUTPUTS < outputs[at]):
            row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
            total = multiply_tile(
                x[at], row, row < rows, weight[at], block, outputs[at], inputs[at], part, span[at], item(FORMATS, at),
                OUTPUTS, DEPTH,
            )  # fmt: skip
            total = add_bias(total, bias, block, before, outputs[at], part)
            store_tile(total, out, part * rows + row, row < rows, block, before, outputs[at], width, FUNCTION, GATED)
        block -= (outputs[at] + OUTPUTS - 1) // OUTPUTS
        before += outputs[at]


@triton.jit
def multiply_tile(
    x, row, has_row, weight, block, outputs, inputs, part, span,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """float32 [rows, OUTPUTS]: each `row` of `x` times a `block` of the outputs, over one `part` of the inputs."""
    output = block * OUTPUTS + tl.arange(0, OUTPUTS)
    first = part * span
    k = first + tl.arange(0, DEPTH)
    if FORMAT is None:
        left = weight + output.to(tl.int64)[:, None] * inputs + k[None, :]
    else:
        left = weight + output.to(tl.int64) * FORMAT.words
        span = tl.minimum(span, inputs - first)
    right = x + row.to(tl.int64)[None, :] * inputs + k[:, None]
    has_output = output < outputs
    total = tl.full((OUTPUTS, row.shape[0]), 0, tl.float32)
    for done in range(0, span, DEPTH):
        has_input = k < inputs - done
        if FORMAT is None:
            a = tl.load(left, has_output[:, None] & has_input[None, :], 0.0)
            left += DEPTH
        else:
            a = dequantize(left, has_output, (first + done) // DEPTH, FORMAT, DEPTH).to(x.dtype.element_ty)
        b = tl.load(right, has_row[None, :] & has_input[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="tf32x3")  # Plain tf32 would cut float32 to 11 bits.
        right += DEPTH
    return tl.trans(total)


@triton.jit
def add_bias(tile, bias, block, before, outputs, part):
    """Adds any bias to the first part. The `before` first of its values belong to other matrices."""
    if bias is not None:
        output = block * tile.shape[1] + tl.arange(0, tile.shape[1])
        tile += tl.load(bias + before + output, output < tl.where(part == 0, outputs, 0), 0.0).to(tl.float32)[None, :]
    return tile


@triton.jit
def store_tile(tile, out, row, has_row, block, before, outputs, width, FUNCTION: tl.constexpr, GATED: tl.constexpr):
    """Activates a tile and stores it in each `row` of `out`. Other stacks have the `before` first outputs."""
    ROWS: tl.constexpr = tile.shape[0]
    OUTPUTS: tl.constexpr = tile.shape[1]
    if GATED:
        gate, unit = tl.split(tl.reshape(tile, (ROWS, OUTPUTS // 2, 2)))
        result = activate_gated(gate, unit, FUNCTION)
        column = block * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        has_column = column < width
    else:
        result = tile if FUNCTION is None else activate(tile, FUNCTION)
        output = block * OUTPUTS + tl.arange(0, OUTPUTS)
        column, has_column = before + output, output < outputs
    place = out + row.to(tl.int64)[:, None] * width + column[None, :]
    tl.store(place, result.to(out.dtype.element_ty), has_row[:, None] & has_column[None, :])
