"""A quantised matrix product as the threads of a pass share it."""

from typing import NamedTuple

import numpy as np

from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.linear import count_tasks, task_panels
from foredraft.models.backends.cpu.machine import LANES, STREAMS
from foredraft.models.backends.cpu.records import Floats, address, call, floats
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.jit import kernel

MAX_PANELS = STREAMS.places  # Of a tile. They lie far apart, so that each is part of a long stream.
MAX_ROWS = 64  # The sums of four panels then take half of the first-level cache.


class PackedQuantized(NamedTuple):
    """A quantised matrix product as a record."""

    round_row: int  # The addresses of its layout's `Functions`.
    multiply: int
    record_bytes: int
    sources: int  # The address of int32 [inputs], if the layout gathers.
    inputs: int  # Those that are stored: whole steps.
    steps: int
    blocks: int
    outputs: int
    panels: int  # The address of uint8 [outputs / 16, a panel's bytes].
    panel_stride: int
    bias: Floats = Floats()


@kernel
def weight_bytes(q: PackedQuantized) -> int:
    return -(-q.outputs // LANES) * q.panel_stride


@kernel
def round_input(q: PackedQuantized, x: np.ndarray, rounded: np.ndarray, row: int) -> None:
    """Puts one row of `x` into `rounded`, which is room for the records of all its rows: [steps, rows]."""
    record, step_stride = address(rounded) + row * q.record_bytes, len(x) * q.record_bytes
    call(q.round_row, (address(x[row]), q.sources, q.steps, record, step_stride))


@kernel
def project_part(
    q: PackedQuantized, x: np.ndarray, rounded: np.ndarray, out: np.ndarray, task: int, tasks: int
) -> None:
    """One task's share of the outputs, once the input is rounded."""
    first, end = task_panels(q.outputs, MAX_PANELS, task, tasks)
    if first >= end:
        return
    rows, apart = len(x), -(-(end - first) // MAX_PANELS)
    row_tiles = -(-rows // MAX_ROWS)
    for panel in range(first, first + apart):
        weights = (q.panels + panel * q.panel_stride, apart * q.panel_stride, -(-(end - panel) // apart), q.blocks)
        for tile in range(row_tiles):
            row, end_row = rows * tile // row_tiles, rows * (tile + 1) // row_tiles
            inputs = (address(rounded) + row * q.record_bytes, rows * q.record_bytes, end_row - row)
            results = (address(out[row, panel * LANES :]), out.strides[0], apart * LANES * 4)
            call(q.multiply, inputs + weights + results)
    for row in range(rows):
        rowwise.add(out[row, first * LANES :], floats(q.bias)[first * LANES : end * LANES])
        out[row, q.outputs : end * LANES] = 0


@kernel
def project_quantized(member: Member, q: PackedQuantized, x: np.ndarray, rounded: np.ndarray, out: np.ndarray) -> None:
    """out[:, :outputs] = x · weightsᵀ + bias."""
    for row in share(member, len(x)):
        round_input(q, x, rounded, row)
    tasks = count_tasks(member, weight_bytes(q))
    for task in share(member, tasks):
        project_part(q, x, rounded, out, task, tasks)


@kernel
def read_rows(read_row: int, q: PackedQuantized, outputs: np.ndarray, out: np.ndarray) -> None:
    """out[i] = the weights of outputs[i]. `read_row` is the address of the layout's function."""
    for index in range(len(outputs)):
        panel = q.panels + outputs[index] // LANES * q.panel_stride
        call(read_row, (panel, outputs[index] % LANES, q.blocks, address(out[index])))
