"""Matrix products over packed weights."""

from typing import NamedTuple

import numpy as np

from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.records import Floats, address, call, floats
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.backends.cpu.tile import MAX_ROWS, STRANDS, WIDTHS, Format, Operands
from foredraft.models.jit import kernel

PREFETCH_BYTES = 1536
TASK_BYTES = 1 << 19  # Long enough to stream well, short enough that no thread ends a phase much before another.


class PackedLinear(NamedTuple):
    """A matrix product as a record. Its inputs and outputs are padded with zeros to multiples of 16."""

    tile_function: int
    format: int
    inputs: int  # With the padding,
    outputs: int  # and without it.
    panels: int  # The address of uint8 [strands, outputs / 16, a panel's bytes in one strand].
    strand_stride: int
    panel_stride: int
    scales: Floats  # Empty unless the format is INT8.
    bias: Floats = Floats()


@kernel
def multiply(tile_function: int, format: int, rows: int, panels: int, o: Operands) -> None:
    """Cover `rows` × `panels` with tiles. A wide tile takes panels far apart, so that each is part of a long stream."""
    tiles = -(-rows // MAX_ROWS)
    width = WIDTHS[-(-rows // tiles) - 1]
    apart = panels // width
    for turn in range(apart + panels % width):
        panel = turn if turn < apart else turn + apart * (width - 1)
        for tile in range(tiles):
            row = rows * tile // tiles
            shape = (format, rows * (tile + 1) // tiles - row, width if turn < apart else 1)
            operands = (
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
            call(tile_function, shape + operands)


@kernel
def count_tasks(member: Member, weight_bytes: int) -> int:
    """Into how many tasks to cut a product. If it has too few panels, some of them are empty."""
    return member.threads * -(-weight_bytes // (TASK_BYTES * member.threads))


@kernel
def task_panels(outputs: int, together: int, task: int, tasks: int) -> tuple[int, int]:
    """The first panel of a task, and the end of its panels. They are handed out `together` at a time."""
    panels = -(-outputs // LANES)
    groups = -(-panels // together)
    return groups * task // tasks * together, min(groups * (task + 1) // tasks * together, panels)


@kernel
def weight_bytes(linear: PackedLinear) -> int:
    return STRANDS * -(-linear.outputs // LANES) * linear.panel_stride


@kernel
def _reads_pairs(linear: PackedLinear) -> bool:
    return linear.format == Format.INT8.value or linear.format == Format.DOTS.value


@kernel
def round_input(linear: PackedLinear, x: np.ndarray, rounded: np.ndarray, row: int) -> None:
    """Puts one row of `x` into `rounded` in 16 bits, if the format reads it so."""
    if linear.format == Format.INT8.value:
        rowwise.quantize(rounded[row], x[row, : linear.inputs])
    elif linear.format == Format.DOTS.value:
        rowwise.round_to_bfloat16(rounded[row], x[row, : linear.inputs])


@kernel
def project_part(
    linear: PackedLinear, x: np.ndarray, rounded: np.ndarray, out: np.ndarray, task: int, tasks: int
) -> None:
    """One task's share of the outputs, once the input is rounded."""
    first, end = task_panels(linear.outputs, WIDTHS[0], task, tasks)
    if first >= end:
        return
    operands = Operands(
        address(rounded[0, 1:]) if _reads_pairs(linear) else address(x),
        rounded.strides[0] if _reads_pairs(linear) else x.strides[0],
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
    multiply(linear.tile_function, linear.format, len(x), end - first, operands)
    scales, bias = floats(linear.scales), floats(linear.bias)
    for row in range(len(x)):
        if linear.format == Format.INT8.value:
            rowwise.scale(out[row, first * LANES :], scales[first * LANES : end * LANES], rounded[row, 0])
        rowwise.add(out[row, first * LANES :], bias[first * LANES : end * LANES])
        out[row, linear.outputs : end * LANES] = 0  # A NaN in the padding would outlive its request.


@kernel
def project(member: Member, linear: PackedLinear, x: np.ndarray, rounded: np.ndarray, out: np.ndarray) -> None:
    """out[:, :outputs] = x[:, :inputs] · weightsᵀ + bias. `rounded` is room for `x` in 16 bits."""
    if _reads_pairs(linear):
        for row in share(member, len(x)):
            round_input(linear, x, rounded, row)
    tasks = count_tasks(member, weight_bytes(linear))
    for task in share(member, tasks):
        project_part(linear, x, rounded, out, task, tasks)
