"""Attention over paged keys and values.

Both are stored as panels, so that the linear layers' tile does the work: a page's keys as one panel of
[head size][16 positions], and its values as head size / 16 panels of [16 positions][16]. A query takes the pages in
order and gives weight zero to what it may not see, so its result does not depend on the queries beside it.
"""

from typing import NamedTuple

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.linear import multiply
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.records import Floats, address, floats
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.backends.cpu.tile import Format, Operands, prefetch
from foredraft.models.jit import inlined, kernel

assert PAGE_SIZE == LANES
KEYS, VALUES = 0, 1
ROW, ROWS, FIRST_PAGE, FORK, HORIZON = range(5)  # Columns of `Rows.runs`.
QUERIES_PER_TASK = 24
# A head's pages lie megabytes apart. Touching one this many pages early has its address translated in good time.
PAGES_AHEAD = 8
_LARGEST_FLOAT16 = np.float32(65504)


class PackedAttention(NamedTuple):
    """An `Attention` as a record."""

    tile_function: int
    heads: int
    kv_heads: int
    head_size: int
    plane_offset: int  # At which word of a page its [KV heads, key or value, 16 × padded head size] begin.
    value_bytes: int  # 4 for float32, or 2 for float16.
    query_norm: Floats  # Empty in a model without them.
    key_norm: Floats
    epsilon: float
    rope: Floats
    rope_pairs: int
    scale: float
    cap: float  # 0: none.
    window: int
    causal: bool
    sinks: Floats  # Empty in a model without them.
    norms_values: bool
    slides: bool  # Whether its plane is among the sliding ones.
    stores: bool  # False if it shares another's plane.


class Rows(NamedTuple):
    """Where the rows of a pass belong."""

    positions: np.ndarray  # int64, as are the next two: see `PackedRows`.
    offsets: np.ndarray
    wanted: np.ndarray
    # int64 [runs, 5]: a few consecutive rows of one segment; its place in `pages`, its fork or -1, and its horizon
    runs: np.ndarray
    pages: np.ndarray  # int64: the page tables of all segments, end to end


class Workspace(NamedTuple):
    """Each thread's room for one task. Each is float32 [threads, queries of a task, ...]."""

    queries: np.ndarray  # the largest head size
    scores: np.ndarray  # the longest context, in whole pages
    mixed: np.ndarray  # the same, padded


@inlined
def _panels(a: PackedAttention, kv: np.ndarray, page: int, head: int, half: int) -> np.ndarray:
    """The KEYS or the VALUES of one head in one page, as words of four bytes."""
    size = PAGE_SIZE * -(-a.head_size // LANES) * LANES * a.value_bytes // 4
    return kv[page, a.plane_offset + (2 * head + half) * size :][:size]


@kernel
def _position_head(a: PackedAttention, head: np.ndarray, norm: np.ndarray, position: int) -> None:
    """Norms and rotates a query or a key, in place."""
    if norm.size:
        rowwise.normalize(head, norm, norm[:0], np.float32(a.epsilon))
    angles = floats(a.rope)[2 * position * a.rope_pairs :]
    rowwise.rotate(head, angles[: a.rope_pairs], angles[a.rope_pairs :])


@inlined
def _put(a: PackedAttention, panels: np.ndarray, index: int, value: np.float32) -> None:
    if a.value_bytes == 4:
        panels[index] = value
    else:
        finite = np.copysign(_LARGEST_FLOAT16, value) if abs(value) > _LARGEST_FLOAT16 else value
        panels.view(np.uint16)[index] = rowwise.float16_bits(finite)


@kernel
def _store(a: PackedAttention, rows: Rows, run: np.ndarray, head: int, qkv: np.ndarray, kv: np.ndarray) -> None:
    size, table = a.head_size, rows.pages[run[FIRST_PAGE] :]
    if run[FORK] >= 0:
        own = table[rows.positions[run[ROW]] // PAGE_SIZE]
        for half in (KEYS, VALUES):
            rowwise.copy(_panels(a, kv, own, head, half), _panels(a, kv, run[FORK], head, half))
    for row in range(run[ROW], run[ROW] + run[ROWS]):
        position = rows.positions[row]
        key = qkv[row, (a.heads + head) * size :][:size]
        value = qkv[row, (a.heads + a.kv_heads + head) * size :][:size]
        _position_head(a, key, floats(a.key_norm), position)
        if a.norms_values:
            rowwise.divide_by_root(value, np.float32(size), np.float32(a.epsilon), np.float32(1))
        page, slot = table[position // PAGE_SIZE], position % PAGE_SIZE
        keys, values = _panels(a, kv, page, head, KEYS), _panels(a, kv, page, head, VALUES)
        for i in range(size):
            _put(a, keys, i * PAGE_SIZE + slot, key[i])
            _put(a, values, (i // LANES * PAGE_SIZE + slot) * LANES + i % LANES, value[i])


@kernel
def _attend(
    a: PackedAttention,
    rows: Rows,
    run: np.ndarray,
    head: int,
    qkv: np.ndarray,
    kv: np.ndarray,
    room: tuple[np.ndarray, np.ndarray, np.ndarray],
    out: np.ndarray,
) -> None:
    """All queries of the rows of `run` that share key head `head`."""
    queries, scores, mixed = room
    size, group = a.head_size, a.heads // a.kv_heads
    count, start = run[ROWS] * group, rows.positions[run[ROW]]
    for query in range(count):
        rowwise.copy(queries[query], qkv[run[ROW] + query // group, (head * group + query % group) * size :][:size])
        _position_head(a, queries[query], floats(a.query_norm), start + query // group)

    ahead = 1 if a.causal else a.window
    end = max(min(start + run[ROWS] - 1 + ahead, run[HORIZON]), start + run[ROWS])
    first_page, end_page = max(start + 1 - a.window, 0) // PAGE_SIZE, -(-end // PAGE_SIZE)
    # The addresses of this head's panels in page 0, and the bytes from one page to the next.
    first_keys, first_values = address(_panels(a, kv, 0, head, KEYS)), address(_panels(a, kv, 0, head, VALUES))
    table, stride = rows.pages[run[FIRST_PAGE] :], kv.strides[0]
    format = Format.KV.value if a.value_bytes == 4 else Format.KV16.value
    for page in range(first_page, end_page):
        keys = first_keys + table[page] * stride
        is_last = page + 1 == end_page
        following = first_values + table[first_page] * stride if is_last else first_keys + table[page + 1] * stride
        prefetch(first_keys + table[min(page + PAGES_AHEAD, end_page - 1)] * stride)
        target = address(scores) + page * PAGE_SIZE * 4
        operands = Operands(
            address(queries), queries.strides[0], keys, 0, 0, size, target, scores.strides[0], 0, following - keys, 0
        )
        multiply(a.tile_function, format, count, 1, operands)

    for query in range(count):
        position = start + query // group
        seen_start, seen_end = max(position + 1 - a.window, 0), max(min(position + ahead, run[HORIZON]), position + 1)
        if a.cap:  # The scores are not scaled yet.
            rowwise.soft_cap(scores[query, seen_start:seen_end], np.float32(a.cap / a.scale))
        sink = floats(a.sinks)[head * group + query % group :][:1]
        rowwise.softmax(scores[query, seen_start:seen_end], np.float32(a.scale), sink)
        scores[query, first_page * PAGE_SIZE : seen_start] = 0
        scores[query, seen_end:end] = 0
        mixed[query] = 0

    for page in range(first_page, end_page):
        values = first_values + table[page] * stride
        prefetch(first_values + table[min(page + PAGES_AHEAD, end_page - 1)] * stride)
        operands = Operands(
            address(scores) + page * PAGE_SIZE * 4,
            scores.strides[0],
            values,
            PAGE_SIZE * LANES * a.value_bytes,
            0,
            min(PAGE_SIZE, end - page * PAGE_SIZE),  # The slots beyond may hold another request's leftovers.
            address(mixed),
            mixed.strides[0],
            LANES * 4,
            first_values + table[min(page + 1, end_page - 1)] * stride - values,
            1,
        )
        multiply(a.tile_function, format, count, -(-size // LANES), operands)

    for query in range(count):
        rowwise.copy(out[run[ROW] + query // group, (head * group + query % group) * size :], mixed[query, :size])


@kernel
def store(member: Member, a: PackedAttention, rows: Rows, qkv: np.ndarray, kv: np.ndarray) -> None:
    """Puts the keys and values of all rows into `kv`, which is float32 [pages, the words of a page]."""
    for head in share(member, a.kv_heads if a.stores else 0):
        for run in range(len(rows.runs)):
            _store(a, rows, rows.runs[run], head, qkv, kv)


@kernel
def attend(
    member: Member, a: PackedAttention, rows: Rows, qkv: np.ndarray, kv: np.ndarray, w: Workspace, out: np.ndarray
) -> None:
    runs = len(rows.runs) if a.heads else 0
    room = (w.queries[member.rank], w.scores[member.rank], w.mixed[member.rank])
    for task in share(member, a.kv_heads * runs):
        _attend(a, rows, rows.runs[task % runs], task // runs, qkv, kv, room, out)
