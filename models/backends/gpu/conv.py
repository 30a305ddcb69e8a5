"""The causal convolution. An entry is a row's input, and a slot holds the last few inputs, oldest first.

No step depends on the result of another, so a program takes a tile of rows at once. walks.py describes the launches.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.models.backends.activations import Activation
from foredraft.models.backends.gpu.activations import activate
from foredraft.models.backends.gpu.early_launch import await_previous_kernel, early_launch
from foredraft.models.backends.gpu.rowwise import load_sum, tiling
from foredraft.models.backends.gpu.walks import PHASES, Walks, entry_of, load_walk
from foredraft.models.backends.torch.recurrence import StatePlane

_ROWS, _COLUMNS = 16, 64


class ConvWeights(NamedTuple):
    weight: torch.Tensor  # float32 [taps, width]
    bias: torch.Tensor | None
    activation: Activation


def conv(parts: torch.Tensor, weights: ConvWeights, walks: Walks, plane: StatePlane) -> torch.Tensor:
    """float32 [rows, width]. Rows of padding are left unwritten."""
    count, rows, width = parts.shape
    entries, out = (parts.new_empty((rows, width), dtype=torch.float32) for _ in range(2))
    (grid, tile), taps, early = tiling(rows, width), len(weights.weight), early_launch(parts.device)
    _log_inputs[grid](parts, entries, plane.log, walks.logged, rows, parts.stride(1), count, width, *tile, **early)
    for phase in PHASES:
        _conv[(triton.cdiv(width, _COLUMNS), walks.at_once(rows))](
            entries, plane.log, plane.slots, weights.weight, weights.bias, out,
            walks.bounds, walks.walks, walks.replayed, phase,
            weights.activation, width, taps, triton.next_power_of_2(taps), _ROWS, _COLUMNS,
            enable_fp_fusion=False, **early,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _log_inputs(
    parts, entries, log, logged, rows, stride,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(EARLY)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = load_sum(parts + row * stride + column, rows * stride, mask, PARTS)
    entry = tl.load(logged + row, row < rows, -1).to(tl.int64)
    tl.store(entries + row * WIDTH + column, x, mask)
    tl.store(log + entry * WIDTH + column, x, mask & (entry >= 0))


@triton.jit(do_not_specialize=["phase"])
def _conv(
    entries, log, slots, weight, bias, out, bounds, walks, replayed, phase,
    FUNCTION: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, PADDED_TAPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(EARLY)
    KEPT: tl.constexpr = TAPS - 1
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = column < WIDTH
    for number in range(tl.load(bounds + phase) + tl.program_id(1), tl.load(bounds + phase + 1), tl.num_programs(1)):
        first_row, first_replayed, replays, steps, source, target, saved_steps = load_walk(walks, number)
        walk = (entries, log, slots, replayed + first_replayed, first_row, replays, source)
        for first in range(replays, steps, ROWS):
            step = (first + tl.arange(0, ROWS))[:, None]
            total = tl.full((ROWS, COLUMNS), 0, tl.float32)
            for tap in tl.static_range(TAPS):
                x = _load_inputs(walk, step - KEPT + tap, step < steps, column, KEPT, WIDTH)
                total += x * tl.load(weight + tap * WIDTH + column, inside, 0.0)
            if bias is not None:
                total += tl.load(bias + column, inside, 0.0)
            place = out + (first_row + step - replays) * WIDTH + column
            tl.store(place, activate(total, FUNCTION), (step < steps) & inside)
        if target >= 0:
            age = tl.arange(0, PADDED_TAPS)[:, None]
            kept = _load_inputs(walk, saved_steps - KEPT + age, age < KEPT, column, KEPT, WIDTH)
            tl.debug_barrier()  # The target may be the source, in which another thread has still to read this place.
            tl.store(slots + (target.to(tl.int64) * KEPT + age) * WIDTH + column, kept, (age < KEPT) & inside)


@triton.jit
def _load_inputs(walk, step, exists, column, KEPT: tl.constexpr, WIDTH: tl.constexpr):
    """[steps, columns]: the inputs of a walk's steps. Those before its first are in its source, or are zeros."""
    entries, log, slots, replayed, first_row, replays, source = walk
    in_source = slots + ((source.to(tl.int64) + 1) * KEPT + step) * WIDTH
    in_entry = entry_of(step, exists & (step >= 0), entries, log, replayed, first_row, replays, WIDTH)
    is_stored = exists & ((step >= 0) | (source >= 0))
    return tl.load(tl.where(step < 0, in_source, in_entry) + column, is_stored & (column < WIDTH), 0.0)
