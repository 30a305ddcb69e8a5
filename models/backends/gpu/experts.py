"""The two products of a mixture of experts, on the tiles of linear.py. routing.py says what a *pair* is.

Each expert's pairs are cut into tiles, and the tiles of all experts are numbered in order. The grid has room for the
most tiles that any routing can give, and a program with none ends at once. So an expert that no row chose is not read.
A pair's sums are the same at any place in any tile, and nothing is added across pairs here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.models.backends.activations import Activation
from foredraft.models.backends.gpu.early_launch import await_previous_kernel
from foredraft.models.backends.gpu.linear import LinearWeights, add_bias, choose_tile, multiply_tile, store_tile
from foredraft.models.backends.gpu.placement import Placement
from foredraft.models.backends.gpu.routing import Assignment, assign
from foredraft.models.backends.gpu.rowwise import activate_parts, tiling
from foredraft.models.program.operations import Experts

_UNEVENNESS = 2  # A tile has room for so many times an expert's even share of the pairs.


class ExpertWeights(NamedTuple):
    """All experts of a layer. Biases are float32 [experts, outputs]."""

    up: LinearWeights  # If gates and units differ in format, it has a stack for each, and they are not interleaved.
    down: LinearWeights

    @classmethod
    def of(cls, op: Experts, placement: Placement) -> "ExpertWeights":
        up = placement.expert_stacks([expert.up for expert in op.experts], op.gated)
        down = placement.expert_stacks([[expert.down] for expert in op.experts])
        device = down[0].values.device
        up_bias = _stacked([expert.up_bias for expert in op.experts], op.gated and len(up) == 1, device)
        down_bias = _stacked([expert.down_bias for expert in op.experts], False, device)
        return cls(LinearWeights(up, up_bias, Activation.of(op.function), op.gated), LinearWeights(down, down_bias))


def _stacked(biases: Sequence[torch.Tensor | None], interleaved: bool, device: torch.device) -> torch.Tensor | None:
    """[experts, outputs], with zeros for an expert that has no bias, or None if none has."""
    if not (present := [bias for bias in biases if bias is not None]):
        return None
    stacked = torch.stack([torch.zeros_like(present[0]) if bias is None else bias for bias in biases])
    return (torch.stack(stacked.chunk(2, 1), 2).flatten(1) if interleaved else stacked).to(device)


def mix(x: torch.Tensor, routes: torch.Tensor, weights: ExpertWeights, counts: torch.Tensor) -> torch.Tensor:
    """float32 [top_k, rows, width]: the weighted results of each row's experts, as parts.

    `counts` is a `Layout`'s. Rows of padding are left unwritten.
    """
    (up, down), rows, top_k = weights, len(x), routes.shape[1] // 2
    assignment = assign(routes, len(down.stacks[0].values), counts)
    dtype = up.stacks[0].dtype
    x = x.to(dtype).contiguous()
    if up.activation and len(up.stacks) > 1:
        raised = _multiply_pairs(x, LinearWeights(up.stacks, up.bias), assignment)
        hidden = activate_parts(raised[None], up.activation, up.gated, dtype)
    else:
        hidden = _multiply_pairs(x, up, assignment)
    return _multiply_pairs(hidden, down, assignment, weighs=True).view(top_k, rows, -1)


def _multiply_pairs(
    x: torch.Tensor, layer: LinearWeights, assignment: Assignment, weighs: bool = False
) -> torch.Tensor:
    """[pairs, outputs]: each pair's input times its expert. `x` has the rows of the pass, or a row for each pair."""
    (stacks, bias, activation, gated), (routes, sizes, pairs) = layer, assignment
    (experts, rows), top_k = pairs.shape, routes.shape[1] // 2
    outputs, count = sum(stack.outputs for stack in stacks), top_k * rows
    out = x.new_empty((count, outputs // (1 + gated)), dtype=x.dtype if activation else torch.float32)
    before, busiest = 0, min(_UNEVENNESS * count // experts, rows)
    for stack in stacks:
        tile, options = choose_tile(busiest, [stack])
        # An expert's first pair opens a tile, and each further tile takes a whole tile of pairs more.
        opened = min(experts, count)
        most_tiles = min(opened + (count - opened) // tile.rows, experts * triton.cdiv(rows, tile.rows))
        ordered = x if stack.sources is None else _in_stored_order(x, stack.sources, routes)
        _experts[(most_tiles, triton.cdiv(stack.outputs, tile.outputs))](
            ordered, stack.values, bias, routes if weighs else None, out, sizes, pairs, rows, len(ordered),
            experts, before, stack.outputs, outputs, stack.stored_inputs, out.shape[1],
            stack.format, activation, gated, top_k, triton.next_power_of_2(experts), **options,
        )  # fmt: skip
        before += stack.outputs
    return out


def _in_stored_order(x: torch.Tensor, sources: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
    """[pairs, stored inputs]: each pair's input, gathered by the sources of its expert."""
    rows, top_k, columns = len(routes), routes.shape[1] // 2, sources.shape[1]
    out = x.new_empty((top_k * rows, columns))
    grid, tile = tiling(*out.shape)
    _gather_pairs[grid](x, sources, routes, out, rows, len(x), x.shape[1], columns, top_k, *tile)
    return out


@triton.jit(do_not_specialize=["rows", "x_rows"])
def _experts(
    x, weight, bias, routes, out, sizes, pairs, rows, x_rows, experts, before, outputs, all_outputs, inputs, width,
    FORMAT: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr, TOP_K: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One tile of one expert's pairs, times a block of its outputs. With `routes` it applies the pairs' weights."""
    await_previous_kernel(EARLY)
    block = tl.program_id(1)
    expert, first = _find_tile(tl.program_id(0), sizes, experts, EXPERTS, ROWS)
    if expert < experts:
        place = first + tl.arange(0, ROWS)
        real = place < tl.load(sizes + expert)
        pair = tl.load(pairs + expert * rows + place, real, 0)
        own = weight + expert.to(tl.int64) * outputs * (inputs if FORMAT is None else FORMAT.words)
        total = multiply_tile(x, pair % x_rows, real, own, block, outputs, inputs, 0, inputs, FORMAT, OUTPUTS, DEPTH)
        total = add_bias(total, bias, block, expert * all_outputs + before, outputs, 0)
        if routes is not None:
            total *= tl.load(routes + pair % rows * (2 * TOP_K) + TOP_K + pair // rows, real, 0.0)[:, None]
        store_tile(total, out, pair, real, block, before, outputs, width, FUNCTION, GATED)


@triton.jit
def _find_tile(tile, sizes, experts, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """The expert that has `tile`, and the first of its pairs in it. Past the last tile, the expert does not exist."""
    each = tl.arange(0, EXPERTS)
    tiles = (tl.load(sizes + each, each < experts, 0) + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    return tl.sum(is_earlier.to(tl.int32), 0), (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * ROWS


@triton.jit(do_not_specialize=["rows", "x_rows"])
def _gather_pairs(
    x, sources, routes, out, rows, x_rows, width, columns,
    TOP_K: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Rows of padding are gathered too: their routes name experts that exist, whatever their logits were."""
    pair = (tl.program_id(0) * PAIRS + tl.arange(0, PAIRS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (pair < TOP_K * rows) & (column < columns)
    expert = tl.load(routes + pair % rows * (2 * TOP_K) + pair // rows, pair < TOP_K * rows, 0.0).to(tl.int32)
    source = tl.load(sources + expert * columns + column, mask, -1)
    tl.store(out + pair * columns + column, tl.load(x + pair % x_rows * width + source, source >= 0, 0.0), mask)
