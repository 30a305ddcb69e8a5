"""Writing the KV cache, which is [layers, key or value, pages, KV heads, PAGE_SIZE, head size]."""

import torch
import triton
import triton.language as tl

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.backends.gpu.layout import Layout
from foredraft.models.backends.gpu.rowwise import Norm, load_sum

_VALUES = 512  # Of each half of its rows' heads, for one program.


def copy_forks(cache: torch.Tensor, layout: Layout) -> None:
    """Once before a pass, for all layers."""
    layers, _, pages, kv_heads, _, size = cache.shape
    values = PAGE_SIZE * size
    _copy_forks[(2 * layers, kv_heads)](
        cache, layout.counts, layout.forks, pages, kv_heads, values, triton.next_power_of_2(values)
    )


def store(
    qkv: torch.Tensor,
    cache: torch.Tensor,
    layout: Layout,
    rope: torch.Tensor | None = None,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
) -> torch.Tensor:
    """Norm and rotate queries and keys, put keys and values into one layer's `cache`, and return the queries.

    `qkv` is [parts, rows, queries | keys | values], and may have no queries. `rope` is float32
    [position, cosine or sine, half a head]. The result is [rows, heads, head size].
    """
    parts, rows, width = qkv.shape
    _, _, kv_heads, _, size = cache.shape
    heads = width // size - 2 * kv_heads
    queries = cache.new_empty((rows, heads, size))
    half = triton.next_power_of_2(triton.cdiv(size, 2))
    height = max(_VALUES // half, 1)
    _store[(triton.cdiv(rows, height), width // size)](
        qkv, queries if heads else cache, cache[0], cache[1],
        layout.counts, layout.positions, layout.slot_bounds, layout.slots,
        rope, query_norm and query_norm.weight, key_norm and key_norm.weight, key_norm.epsilon if key_norm else 0.0,
        rows, parts, heads, kv_heads, size, PAGE_SIZE, height, half,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["pages"])
def _copy_forks(cache, counts, forks, pages, KV_HEADS: tl.constexpr, VALUES: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    plane = cache + (tl.program_id(0).to(tl.int64) * pages * KV_HEADS + tl.program_id(1)) * VALUES + index
    for fork in range(tl.load(counts + 2)):  # In order: one fork's page can be the next one's source.
        source = tl.load(forks + 2 * fork).to(tl.int64) * (KV_HEADS * VALUES)
        target = tl.load(forks + 2 * fork + 1).to(tl.int64) * (KV_HEADS * VALUES)
        tl.store(plane + target, tl.load(plane + source, index < VALUES), index < VALUES)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["rows"])
def _store(
    qkv, queries, keys, values, counts, positions, slot_bounds, slots, rope, query_norm, key_norm, epsilon, rows,
    PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """One head of some rows, held as the two halves that RoPE mixes."""
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    MIDDLE: tl.constexpr = (SIZE + 1) // 2
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    real = row < tl.load(counts)
    d = tl.arange(0, HALF)[None, :]
    has_low, has_high = real[:, None] & (d < MIDDLE), real[:, None] & (d < SIZE - MIDDLE)
    source = qkv + row[:, None] * WIDTH + head * SIZE + d
    low = load_sum(source, rows * WIDTH, has_low, PARTS)
    high = load_sum(source + MIDDLE, rows * WIDTH, has_high, PARTS)

    if head < HEADS + KV_HEADS:
        if key_norm is not None:
            weight = key_norm
            if query_norm is not None:  # noqa: SIM102 (The outer test is settled at compile time.)
                if head < HEADS:
                    weight = query_norm
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + epsilon)[:, None]
            low *= scale * tl.load(weight + d, d < MIDDLE, 0.0)
            high *= scale * tl.load(weight + MIDDLE + d, d < SIZE - MIDDLE, 0.0)
        if rope is not None:
            angle = rope + tl.load(positions + row, real, 0)[:, None] * SIZE + d
            cos, sin = tl.load(angle, has_low, 0.0), tl.load(angle + MIDDLE, has_low, 0.0)
            low, high = low * cos - high * sin, high * cos + low * sin

    narrow_low, narrow_high = low.to(keys.dtype.element_ty), high.to(keys.dtype.element_ty)
    if head < HEADS:
        query = queries + (row[:, None] * HEADS + head) * SIZE + d
        tl.store(query, narrow_low, has_low)
        tl.store(query + MIDDLE, narrow_high, has_high)
    else:
        plane = keys
        if head >= HEADS + KV_HEADS:
            plane = values
        first = tl.load(slot_bounds + row, real, 0)
        copies = tl.load(slot_bounds + row + 1, real, 0) - first
        for copy in range(tl.max(copies, 0)):
            slot = tl.load(slots + first + copy, copy < copies, 0).to(tl.int64)[:, None]
            place = plane + ((slot // PAGE * KV_HEADS + (head - HEADS) % KV_HEADS) * PAGE + slot % PAGE) * SIZE + d
            tl.store(place, narrow_low, has_low & (copy < copies)[:, None])
            tl.store(place + MIDDLE, narrow_high, has_high & (copy < copies)[:, None])
