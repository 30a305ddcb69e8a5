"""Matrix products whose rows are independent of the batch.

The weights are the left operand, so that they fill the 64 rows of Hopper's matrix instruction however few the tokens.
An output is then the same chain of the same instruction in every tile; only how many are computed at once varies.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from foredraft.models.backends.gpu.early_launch import await_previous_kernel, early_launch, is_hopper_or_later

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
# A step in float32 is three products, so its depth orders the sums, and it needs more registers.
_FLOAT32_TILES = (Tile(16, 64, 128, 4, 6), Tile(32, 64, 128, 4, 6))


class LinearWeights(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs], contiguous. If gated, each gate's row is followed by its unit's.
    bias: torch.Tensor | None = None
    activation: tuple[float, float] | None = None  # A value of SLOPE_AND_CURVE.
    gated: bool = False


def interleave(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """The weight or the bias of a gated `LinearWeights`."""
    return torch.stack([gate, up], 1).flatten(0, 1)


def linear_parts(x: torch.Tensor, layer: LinearWeights) -> torch.Tensor:
    """[parts, rows, outputs], which the next kernel adds up as it reads them. They are float32.

    An activation's result is one part, of the weights' type.
    Few outputs would leave most of the card idle, so the inputs are split among several programs.
    """
    weight, bias, activation, gated = layer
    x = x.to(weight.dtype).contiguous()
    rows, (outputs, inputs) = len(x), weight.shape
    parts = 1 if activation else count_parts(outputs, inputs)
    out = x.new_empty((parts, rows, outputs // (1 + gated)), dtype=weight.dtype if activation else torch.float32)
    is_wide = weight.dtype == torch.float32
    tiles = _FLOAT32_TILES if is_wide else TILES
    tile = next((tile for tile in tiles if rows <= tile.rows), tiles[-1])
    # ptxas would spill a few registers in float32, and before Hopper, unless it is told to use them all.
    registers = 255 if is_wide or not is_hopper_or_later(x.device) else None
    depth, unit = tile.depth_bytes // weight.element_size(), _SPAN_BYTES // weight.element_size()
    span = triton.cdiv(inputs, parts * unit) * unit
    grid = (triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), parts)
    _linear[grid](
        x, weight, bias, out, rows, outputs, inputs, span, *(activation or (0.0, 0.0)),
        ACTIVATE=bool(activation), GATED=gated, ROWS=tile.rows, OUTPUTS=tile.outputs, DEPTH=depth,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=registers, enable_fp_fusion=False,
        **early_launch(x.device),
    )  # fmt: skip
    return out


def vendor_parts(x: torch.Tensor, layer: LinearWeights) -> torch.Tensor:
    """The same from cuBLAS, which picks its kernel by the number of rows."""
    out = F.linear(x.to(layer.weight.dtype), layer.weight, layer.bias)
    if layer.activation:
        gate = out[:, ::2] if layer.gated else out
        gate = F.gelu(gate, approximate="tanh") if layer.activation[1] else F.silu(gate)
        out = gate * out[:, 1::2] if layer.gated else gate
    return out.contiguous()[None]


def count_parts(outputs: int, inputs: int) -> int:
    fitting = _PROGRAMS // triton.cdiv(outputs, TILES[0].outputs)
    return max(min(fitting, inputs // _LEAST_PART, _MOST_PARTS), 1)


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x, weight, bias, out, rows, outputs, inputs, span, slope, curve,
    ACTIVATE: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(EARLY)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    part = tl.program_id(2)
    k = part * span + tl.arange(0, DEPTH)
    left = weight + output.to(tl.int64)[:, None] * inputs + k[None, :]
    right = x + row.to(tl.int64)[None, :] * inputs + k[:, None]
    has_output, has_row = (output < outputs)[:, None], (row < rows)[None, :]
    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    for done in range(0, span, DEPTH):
        has_input = k < inputs - done
        a = tl.load(left, has_output & has_input[None, :], 0.0)
        b = tl.load(right, has_row & has_input[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="tf32x3")  # Plain tf32 would cut float32 to 11 bits.
        left += DEPTH
        right += DEPTH

    result = tl.trans(total)
    if bias is not None:
        result += tl.load(bias + output, output < tl.where(part == 0, outputs, 0), 0.0).to(tl.float32)[None, :]
    if GATED:
        result, unit = tl.split(tl.reshape(result, (ROWS, OUTPUTS // 2, 2)))
        column, width = tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2), outputs // 2
    else:
        column, width = output, outputs
    if ACTIVATE:
        result = result / (1 + tl.exp(-result * (slope + curve * result * result)))
    if GATED:
        result *= unit
    place = out + (part * rows + row).to(tl.int64)[:, None] * width + column[None, :]
    tl.store(place, result.to(out.dtype.element_ty), (row < rows)[:, None] & (column < width)[None, :])
