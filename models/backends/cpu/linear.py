"""Matrix products over packed weights."""

from typing import NamedTuple

import numpy as np

from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.records import Floats, address, floats
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.backends.cpu.tile import MAX_ROWS, STRANDS, WIDTHS, Format, Operands, run_tile
from foredraft.models.jit import kernel

PREFETCH_BYTES = 1536
TASK_BYTES = 1 << 19  # Long enough to stream well, short enough that no thread ends a phase much before another.


class PackedLinear(NamedTuple):
    """A matrix product as a record. Its inputs and outputs are padded with zeros to multiples of 16."""

    format: int
    inputs: int  # With the padding,
    outputs: int  # and without it.
    panels: int  # The address of uint8 [strands, outputs / 16, a panel's bytes in one strand].
    strand_stride: int
    panel_stride: int
    scales: Floats  # Empty unless the format is INT8.
    bias: Floats = Floats()


@kernel
def _tile(format: int, height: int, width: int, operands: Operands) -> None:
    run_tile(format, height, width, operands)


@kernel
def multiply(format: int, rows: int, panels: int, o: Operands) -> None:
    """Cover `rows` × `panels` with tiles. A wide tile takes panels far apart, so that each is part of a long stream."""
    tiles = -(-rows // MAX_ROWS)
    width = WIDTHS[-(-rows // tiles) - 1]
    apart = panels // width
    for turn in range(apart + panels % width):
        panel = turn if turn < apart else turn + apart * (width - 1)
        for tile in range(tiles):
            row = rows * tile // tiles
            part = Operands(
                o.rows + row * o.row_stride,
                o.row_stride,
                o.panels + panel * o.panel_stride,
                apart * o.panel_stride,
                o.strand_stride,
                o.inputs,
                o.out + row * o.out_row_stride + panel * o.out_panel_stride,
                o.out_row_stride,
                apart * o.out_panel_stride,
                o.ahead,
                o.add,
            )
            _tile(format, rows * (tile + 1) // tiles - row, width if turn < apart else 1, part)


@kernel
def count_tasks(member: Member, groups: int, weight_bytes: int) -> int:
    """Into how many tasks to cut a product, whose panels go in so many groups."""
    return min(groups, member.threads * -(-weight_bytes // (TASK_BYTES * member.threads)))


@kernel
def project(member: Member, linear: PackedLinear, x: np.ndarray, rounded: np.ndarray, out: np.ndarray) -> None:
    """out[:, :outputs] = x[:, :inputs] · weightsᵀ + bias. `rounded` is room for `x` in 16 bits."""
    rows, quantized = len(x), linear.format == Format.INT8.value
    paired = quantized or linear.format == Format.DOTS.value
    if paired:
        for row in share(member, rows):
            if quantized:
                rowwise.quantize(rounded[row], x[row, : linear.inputs])
            else:
                rowwise.round_to_bfloat16(rounded[row], x[row, : linear.inputs])

    scales, bias = floats(linear.scales), floats(linear.bias)
    panels = -(-linear.outputs // LANES)
    groups = -(-panels // WIDTHS[0])
    tasks = count_tasks(member, groups, STRANDS * panels * linear.panel_stride)
    for task in share(member, tasks):
        first, end = groups * task // tasks * WIDTHS[0], min(groups * (task + 1) // tasks * WIDTHS[0], panels)
        operands = Operands(
            address(rounded[0, 1:]) if paired else address(x),
            rounded.strides[0] if paired else x.strides[0],
            linear.panels + first * linear.panel_stride,
            linear.panel_stride,
            linear.strand_stride,
            linear.inputs,
            address(out[0, first * LANES :]),
            out.strides[0],
            LANES * 4,
            PREFETCH_BYTES,
            0,
        )
        multiply(linear.format, rows, end - first, operands)
        for row in range(rows):
            if quantized:
                rowwise.scale(out[row, first * LANES :], scales[first * LANES : end * LANES], rounded[row, 0])
            rowwise.add(out[row, first * LANES :], bias[first * LANES : end * LANES])
            out[row, linear.outputs : end * LANES] = 0  # A NaN in the padding would outlive its request.
