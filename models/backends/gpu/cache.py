"""Writing the KV cache, which is [layers, key or value, pages, KV heads, PAGE_SIZE, head size]."""

import torch
import triton
import triton.language as tl

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.backends.gpu.early_launch import await_previous_kernel, early_launch
from foredraft.models.backends.gpu.layout import Layout
from foredraft.models.backends.gpu.rowwise import load_sum
from foredraft.models.program.operations import HeadNorms

_VALUES = 512  # Of each half of its rows' heads, for one program.


def copy_forks(cache: torch.Tensor, layout: Layout) -> None:
    """Fills each fork's page from its source, in all layers. It runs once, before a pass."""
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
    norms: HeadNorms | None = None,
    only_queries: bool = False,
) -> torch.Tensor:
    """Norm and rotate queries and keys, put keys and values into one layer's `cache`, and return the queries.

    `qkv` is [parts, rows, queries | keys | values], and may have no queries, or `only_queries`. `rope` is float32
    [position, cosine or sine, pairs], as in `Attention`. The result is [rows, heads, head size].
    """
    parts, rows, width = qkv.shape
    _, _, kv_heads, _, size = cache.shape
    heads = width // size - (0 if only_queries else 2 * kv_heads)
    queries = cache.new_empty((rows, heads, size))
    half = triton.next_power_of_2(triton.cdiv(size, 2))
    height = max(_VALUES // half, 1)
    _store[(triton.cdiv(rows, height), width // size)](
        qkv, queries if heads else cache, cache[0], cache[1],
        layout.counts, layout.positions, layout.slot_bounds, layout.slots,
        rope, *(norms or (None, None, 0.0, False)), rows, parts, qkv.stride(1),
        heads, kv_heads, size, PAGE_SIZE, height, half, 0 if rope is None else rope.shape[2],
        **early_launch(qkv.device),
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
    qkv, queries, keys, values, counts, positions, slot_bounds, slots, rope, query_norm, key_norm, epsilon,
    NORMS_VALUES: tl.constexpr, rows, PARTS: tl.constexpr, STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One head of some rows, held as the two halves that RoPE mixes."""
    await_previous_kernel(EARLY)
    MIDDLE: tl.constexpr = (SIZE + 1) // 2
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    real = row < tl.load(counts)
    d = tl.arange(0, HALF)[None, :]
    has_low, has_high = real[:, None] & (d < MIDDLE), real[:, None] & (d < SIZE - MIDDLE)
    low_at, high_at = d, d + MIDDLE
    if PAIRS > 0 and PAIRS < MIDDLE:  # Each half holds its side of the pairs, and then half of what is not rotated.
        low_at, high_at = tl.where(d < PAIRS, d, d + PAIRS), tl.where(d < PAIRS, d + PAIRS, d + MIDDLE)
    source = qkv + row[:, None] * STRIDE + head * SIZE
    low = load_sum(source + low_at, rows * STRIDE, has_low, PARTS)
    high = load_sum(source + high_at, rows * STRIDE, has_high, PARTS)

    if head < HEADS + KV_HEADS:
        if key_norm is not None:
            weight = key_norm
            if head < HEADS:
                weight = query_norm
            scale = _inverse_rms(low, high, epsilon, SIZE)
            low *= scale * tl.load(weight + low_at, d < MIDDLE, 0.0)
            high *= scale * tl.load(weight + high_at, d < SIZE - MIDDLE, 0.0)
        if rope is not None:
            angle = rope + tl.load(positions + row, real, 0)[:, None] * (2 * PAIRS) + d
            turns = real[:, None] & (d < PAIRS)
            cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + PAIRS, turns, 0.0)
            low, high = low * cos - high * sin, high * cos + low * sin
    elif NORMS_VALUES:
        scale = _inverse_rms(low, high, epsilon, SIZE)
        low, high = low * scale, high * scale

    narrow_low, narrow_high = low.to(keys.dtype.element_ty), high.to(keys.dtype.element_ty)
    if head < HEADS:
        query = queries + (row[:, None] * HEADS + head) * SIZE
        tl.store(query + low_at, narrow_low, has_low)
        tl.store(query + high_at, narrow_high, has_high)
    else:
        plane = keys
        if head >= HEADS + KV_HEADS:
            plane = values
        first = tl.load(slot_bounds + row, real, 0)
        copies = tl.load(slot_bounds + row + 1, real, 0) - first
        for copy in range(tl.max(copies, 0)):
            slot = tl.load(slots + first + copy, copy < copies, 0).to(tl.int64)[:, None]
            place = plane + ((slot // PAGE * KV_HEADS + (head - HEADS) % KV_HEADS) * PAGE + slot % PAGE) * SIZE
            tl.store(place + low_at, narrow_low, has_low & (copy < copies)[:, None])
            tl.store(place + high_at, narrow_high, has_high & (copy < copies)[:, None])


@triton.jit
def _inverse_rms(low, high, epsilon, SIZE: tl.constexpr):
    return tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + epsilon)[:, None]
