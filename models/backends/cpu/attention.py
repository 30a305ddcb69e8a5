"""Attention over paged keys and values.

Both are stored as panels, so that the linear layers' tile does the work: a page's keys as one panel of
[head size][16 positions], and its values as head size / 16 panels of [16 positions][16]. A query takes the pages in
order and gives weight zero to what it may not see, so its result does not depend on the queries beside it.
"""

from typing import NamedTuple

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.linear import address, multiply
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.backends.cpu.tile import Format, Operands, prefetch
from foredraft.models.jit import kernel

assert PAGE_SIZE == LANES
KEYS, VALUES = 0, 1
ROW, ROWS, FIRST_PAGE, FORK, END = range(5)  # Columns of `Rows.runs`.
QUERIES_PER_TASK = 24
# A head's pages lie megabytes apart. Touching one this many pages early has its address translated in good time.
PAGES_AHEAD = 8


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    epsilon: np.float32
    query_norm: np.ndarray  # float32 [layers, head size or 0]
    key_norm: np.ndarray
    scale: np.ndarray  # float32 [layers]
    window: np.ndarray  # int64 [layers]: how many positions a query sees, its own included
    causal: np.ndarray  # bool [layers]. If not, a query sees as far ahead as it does back, up to its segment's end.
    rope_kind: np.ndarray  # int64 [layers]
    rope: np.ndarray  # float32 [kinds, positions, cos and sin, head size / 2 or 0]


class Rows(NamedTuple):
    """Where the rows of a pass belong."""

    positions: np.ndarray  # int64 [rows]
    # int64 [runs, 5]: a few consecutive rows of one segment; its place in `pages`, its fork or -1, and its end
    runs: np.ndarray
    pages: np.ndarray  # int64: the page tables of all segments, end to end


class Workspace(NamedTuple):
    """Each is float32 [threads, queries of a task, ...]."""

    queries: np.ndarray  # head size
    scores: np.ndarray  # the longest context, in whole pages
    mixed: np.ndarray  # head size, padded


@kernel
def _position_head(a: Attention, layer: int, head: np.ndarray, norm: np.ndarray, position: int) -> None:
    if norm.size:
        rowwise.normalize(head, norm, norm[:0], a.epsilon)
    angles = a.rope[a.rope_kind[layer], position]
    rowwise.rotate(head, angles[0], angles[1])


@kernel
def _store(a: Attention, layer: int, rows: Rows, run: np.ndarray, head: int, qkv: np.ndarray, kv: np.ndarray) -> None:
    size, table, plane = a.head_size, rows.pages[run[FIRST_PAGE] :], layer * a.kv_heads + head
    if run[FORK] >= 0:
        for half in (KEYS, VALUES):
            rowwise.copy(kv[table[rows.positions[run[ROW]] // PAGE_SIZE], plane, half], kv[run[FORK], plane, half])
    for row in range(run[ROW], run[ROW] + run[ROWS]):
        position = rows.positions[row]
        key = qkv[row, (a.heads + head) * size :][:size]
        value = qkv[row, (a.heads + a.kv_heads + head) * size :][:size]
        _position_head(a, layer, key, a.key_norm[layer], position)
        page, slot = kv[table[position // PAGE_SIZE], plane], position % PAGE_SIZE
        for i in range(size):
            page[KEYS, i * PAGE_SIZE + slot] = key[i]
            page[VALUES, (i // LANES * PAGE_SIZE + slot) * LANES + i % LANES] = value[i]


@kernel
def _attend(
    a: Attention,
    layer: int,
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
        _position_head(a, layer, queries[query], a.query_norm[layer], start + query // group)

    ahead = 1 if a.causal[layer] else a.window[layer]
    end = min(start + run[ROWS] - 1 + ahead, run[END])
    first_page, end_page = max(start + 1 - a.window[layer], 0) // PAGE_SIZE, -(-end // PAGE_SIZE)
    table, plane = rows.pages[run[FIRST_PAGE] :], layer * a.kv_heads + head
    for page in range(first_page, end_page):
        keys = address(kv[table[page], plane, KEYS])
        following = kv[table[page + 1], plane, KEYS] if page + 1 < end_page else kv[table[first_page], plane, VALUES]
        prefetch(address(kv[table[min(page + PAGES_AHEAD, end_page - 1)], plane, KEYS]))
        target = address(scores) + page * PAGE_SIZE * 4
        operands = Operands(
            address(queries), size * 4, keys, 0, 0, size, target, scores.strides[0], 0, address(following) - keys, 0
        )
        multiply(Format.KV.value, count, 1, operands)

    for query in range(count):
        position = start + query // group
        seen_start, seen_end = max(position + 1 - a.window[layer], 0), min(position + ahead, end)
        rowwise.softmax(scores[query, seen_start:seen_end], a.scale[layer])
        scores[query, first_page * PAGE_SIZE : seen_start] = 0
        scores[query, seen_end:end] = 0
        mixed[query] = 0

    for page in range(first_page, end_page):
        values = address(kv[table[page], plane, VALUES])
        prefetch(address(kv[table[min(page + PAGES_AHEAD, end_page - 1)], plane, VALUES]))
        operands = Operands(
            address(scores) + page * PAGE_SIZE * 4,
            scores.strides[0],
            values,
            PAGE_SIZE * LANES * 4,
            0,
            min(PAGE_SIZE, end - page * PAGE_SIZE),  # The slots beyond may hold another request's leftovers.
            address(mixed),
            mixed.strides[0],
            LANES * 4,
            address(kv[table[min(page + 1, end_page - 1)], plane, VALUES]) - values,
            1,
        )
        multiply(Format.KV.value, count, mixed.shape[1] // LANES, operands)

    for query in range(count):
        rowwise.copy(out[run[ROW] + query // group, (head * group + query % group) * size :], mixed[query, :size])


@kernel
def store(member: Member, a: Attention, layer: int, rows: Rows, qkv: np.ndarray, kv: np.ndarray) -> None:
    """`kv` is float32 [pages, layers × key heads, keys and values, 16 × padded head size]."""
    for head in share(member, a.kv_heads):
        for run in range(len(rows.runs)):
            _store(a, layer, rows, rows.runs[run], head, qkv, kv)


@kernel
def attend(
    member: Member, a: Attention, layer: int, rows: Rows, qkv: np.ndarray, kv: np.ndarray, w: Workspace, out: np.ndarray
) -> None:
    runs = len(rows.runs)
    room = (w.queries[member.rank], w.scores[member.rank], w.mixed[member.rank])
    for task in share(member, a.kv_heads * runs):
        _attend(a, layer, rows, rows.runs[task % runs], task // runs, qkv, kv, room, out)
