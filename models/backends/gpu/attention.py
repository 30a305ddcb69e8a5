"""Paged attention with a fixed split of the keys.

Keys are cut into tiles by their position, and the tiles are dealt out to a fixed number of splits in turn. A program
follows one split, for the queries of a few rows that share a KV head. A second kernel merges the splits in order.
So one long text fills the card, the scratch space does not grow with it, and a row's sums depend on its position alone:
a tile that a row cannot see, but its neighbour can, multiplies its sums by exactly one and adds exactly zero.
"""

import math

import torch
import triton
import triton.language as tl

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.backends.gpu.activations import soft_cap
from foredraft.models.backends.gpu.early_launch import await_previous_kernel, early_launch, is_hopper_or_later
from foredraft.models.backends.gpu.layout import Layout
from foredraft.models.program.operations import Heads

_PROGRAMS = 64  # For one run of rows.
_MOST_SPLITS = 16
_RUNS_AT_ONCE = 32  # A graph's grid is fixed, and a program with nothing to do still costs its launch.
# Of the pipeline of loads. Half of them go to the page table.
_HOPPER_STAGES, _AMPERE_STAGES = 5, 3
_MERGED_VALUES = 1024
_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are kept in base 2.
_NO_WINDOW = 2**30  # With a position added, it still fits 32 bits.


def rows_per_run(heads: Heads, dtype: torch.dtype) -> int:
    """The most rows whose queries one program can take, which bounds the runs of a `Layout`."""
    return _tile(heads, dtype)[0] // (heads.queries // heads.kv)


def attend(
    queries: torch.Tensor,
    cache: torch.Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    causal: bool = True,
    cap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """[rows, heads * head size], from queries [rows, heads, head size] and one layer's cache.

    A row sees the keys less than `window` away, up to its own or, if not `causal`, to its segment's horizon.
    """
    rows, heads, size = queries.shape
    kv_heads = cache.shape[2]
    height, keys = _tile(Heads(heads, kv_heads, size), cache.dtype)
    if layout.rows_per_run * heads > height * kv_heads:
        raise ValueError("the layout's runs are too long for this model")
    splits, padded = min(max(_PROGRAMS // kv_heads, 2), _MOST_SPLITS), _padded(size)
    window = min(window or _NO_WINDOW, _NO_WINDOW)
    if is_hopper_or_later(queries.device):
        stages, warps, registers = _HOPPER_STAGES, 4, None
    else:  # On Ada a tall tile spills with four warps, and with eight unless ptxas is told to use all registers.
        stages, warps, registers = _AMPERE_STAGES, 8 if height >= 64 else 4, 255
    sums = queries.new_empty((splits, rows * heads, size), dtype=torch.float32)
    peaks, masses = (sums.new_empty((splits, rows * heads)) for _ in range(2))
    _attend[(splits, kv_heads, min(rows, _RUNS_AT_ONCE))](
        queries, cache[0], cache[1], sums, peaks, masses, layout.counts, layout.runs, layout.positions, layout.pages,
        rows, scale * _LOG2_E.value, cap and cap * _LOG2_E.value, window, 1 if causal else window,
        heads, kv_heads, size, PAGE_SIZE, splits, height, keys, padded,
        num_warps=warps, num_stages=stages, maxnreg=registers, **early_launch(queries.device),
    )  # fmt: skip
    out, merged = queries.new_empty((rows, heads * size)), max(_MERGED_VALUES // padded, 1)
    _merge[(triton.cdiv(rows * heads, merged),)](
        sums, peaks, masses, sinks, out, layout.counts, rows, heads, size, splits, merged, padded,
        num_warps=8, **early_launch(queries.device),
    )  # fmt: skip
    return out


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


def _tile(heads: Heads, dtype: torch.dtype) -> tuple[int, int]:
    """How many queries and keys a program takes at once: as many as its registers hold."""
    wide = dtype.itemsize == 4
    head_bytes = _padded(heads.size) * dtype.itemsize
    queries = 16 if wide or head_bytes > 256 else 64
    keys = 16 if wide or head_bytes > 512 else 32 if head_bytes > 256 else 64
    return max(queries, triton.next_power_of_2(heads.queries // heads.kv)), keys


@triton.jit(do_not_specialize=["rows", "window", "ahead"])
def _attend(
    queries, keys, values, sums, peaks, masses, counts, runs, positions, pages, rows, scale, cap, window, ahead,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    SPLITS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(EARLY)
    SHARING: tl.constexpr = HEADS // KV_HEADS
    split, kv_head = tl.program_id(0), tl.program_id(1)
    # What the compiler would hoist out of this loop would take registers from the inner one.
    for run in tl.range(tl.program_id(2), tl.load(counts + 1), tl.num_programs(2), disable_licm=True):
        first_row, count = tl.load(runs + 4 * run), tl.load(runs + 4 * run + 1)
        table, furthest = pages + tl.load(runs + 4 * run + 2), tl.load(runs + 4 * run + 3)
        start = tl.load(positions + first_row)
        begin = tl.maximum(start - window + 1, 0)
        end = tl.maximum(tl.minimum(start + count - 1 + ahead, furthest), start + count)
        tile = begin // KEYS
        tile += (split + SPLITS - tile % SPLITS) % SPLITS

        lane, d = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
        real, position = lane // SHARING < count, start + lane // SHARING
        horizon = tl.maximum(tl.minimum(position + ahead, furthest), position + 1)
        index = (first_row + lane // SHARING) * HEADS + kv_head * SHARING + lane % SHARING
        kept = split * rows * HEADS + index
        peak = tl.full((QUERIES,), -1e30, tl.float32)  # Finite, so that a row that has seen nothing gets no NaN.
        mass = tl.full((QUERIES,), 0, tl.float32)
        if tile * KEYS < end:
            query = tl.load(queries + index[:, None] * SIZE + d, real[:, None] & (d < SIZE), 0.0)
            total = tl.full((QUERIES, PADDED), 0, tl.float32)
            for first in range(tile * KEYS, end, SPLITS * KEYS):
                at = first + tl.arange(0, KEYS)
                written = (at >= begin) & (at < end)  # Any other slot may hold NaN, which no weight would cancel.
                page = tl.load(table + at // PAGE, written, 0)
                place = ((page * KV_HEADS + kv_head) * PAGE + at % PAGE).to(tl.int64)[:, None] * SIZE + d
                key = tl.load(keys + place, written[:, None] & (d < SIZE), 0.0)
                value = tl.load(values + place, written[:, None] & (d < SIZE), 0.0)
                visible = (at[None, :] > (position - window)[:, None]) & (at[None, :] < horizon[:, None])
                score = tl.dot(query, tl.trans(key), input_precision="tf32x3") * scale
                if cap is not None:
                    score = soft_cap(score, cap)
                score = tl.where(visible, score, float("-inf"))
                highest = tl.maximum(peak, tl.max(score, 1))
                weight = tl.exp2(score - highest[:, None])
                fade = tl.where(highest == peak, 1.0, tl.exp2(peak - highest))
                mass = mass * fade + tl.sum(weight, 1)
                total = tl.dot(weight.to(value.dtype), value, total * fade[:, None], input_precision="tf32x3")
                peak = highest
            tl.store(sums + kept.to(tl.int64)[:, None] * SIZE + d, total, real[:, None] & (d < SIZE))
        tl.store(peaks + kept, peak, real)
        tl.store(masses + kept, mass, real)


@triton.jit(do_not_specialize=["rows"])
def _merge(
    sums, peaks, masses, sinks, out, counts, rows,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr, QUERIES: tl.constexpr, PADDED: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(EARLY)
    index = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES))[:, None]
    d = tl.arange(0, PADDED)[None, :]
    real = index < tl.load(counts) * HEADS
    highest = tl.full((QUERIES, 1), -1e30, tl.float32)
    for split in tl.static_range(SPLITS):
        highest = tl.maximum(highest, tl.load(peaks + split * rows * HEADS + index, real, 0.0))
    mass = tl.full((QUERIES, 1), 0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + index % HEADS) * _LOG2_E
        highest = tl.maximum(highest, sink)
        mass = tl.exp2(sink - highest)
    total = tl.full((QUERIES, PADDED), 0, tl.float32)
    for split in tl.static_range(SPLITS):
        kept = split * rows * HEADS + index
        own, fade = tl.load(masses + kept, real, 0.0), tl.exp2(tl.load(peaks + kept, real, 0.0) - highest)
        mass += own * fade
        # A split that saw no key may have left its sums unwritten.
        total += tl.load(sums + kept.to(tl.int64) * SIZE + d, (own > 0) & (d < SIZE), 0.0) * fade
    result = total / tl.where(real, mass, 1.0)
    tl.store(out + index * SIZE + d, result.to(out.dtype.element_ty), (index < rows * HEADS) & (d < SIZE))
