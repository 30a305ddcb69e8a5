"""Chooses each row's experts, and then lists each expert's rows.

A row and one of its experts make a *pair*. A row's pairs are ranked by their experts' numbers, and the pair of rank r
has the number r * rows + row. So results by pair are [top_k, rows, width]: parts, which add up in the experts' order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.models.backends.gpu.activations import sigmoid
from foredraft.models.backends.gpu.early_launch import await_previous_kernel, early_launch
from foredraft.models.backends.gpu.rowwise import load_sum
from foredraft.models.program.operations import Routing

_SCORES = 128  # For one program, unless a row has more. It is one warp, so that a choice waits at no barrier.
_MATCHES = 1024  # Experts times rows, for one program that lists pairs.


class Assignment(NamedTuple):
    """The pairs of a pass, by expert. Rows of padding have none."""

    routes: torch.Tensor  # As `route` returns them.
    sizes: torch.Tensor  # int32 [experts]: how many pairs each has.
    pairs: torch.Tensor  # int32 [experts, rows]. Each row begins with so many pairs, and the rest is unwritten.


def route(logits: torch.Tensor, routing: Routing) -> torch.Tensor:
    """float32 [rows, experts in rising order | their weights], from the parts of the logits."""
    parts, rows, experts = logits.shape
    routes = logits.new_empty((rows, 2 * routing.top_k), dtype=torch.float32)
    groups = routing.groups if routing.kept_groups < routing.groups else 1
    padded_groups, padded_members = triton.next_power_of_2(groups), triton.next_power_of_2(experts // groups)
    height = max(_SCORES // (padded_groups * padded_members), 1)
    _route[(triton.cdiv(rows, height),)](
        logits, routing.bias, routing.scales, routes, rows, logits.stride(1),
        parts, routing.top_k, routing.sigmoid, routing.renormalize, groups, routing.kept_groups, experts // groups,
        height, padded_groups, padded_members, num_warps=1, enable_fp_fusion=False, **early_launch(routes.device),
    )  # fmt: skip
    return routes


def assign(routes: torch.Tensor, experts: int, counts: torch.Tensor) -> Assignment:
    """Lists each expert's pairs. `counts` is a `Layout`'s, and says how many rows are real."""
    rows, top_k = len(routes), routes.shape[1] // 2
    sizes, pairs = (routes.new_empty(shape, dtype=torch.int32) for shape in [(experts,), (experts, rows)])
    padded_rows = triton.next_power_of_2(rows)
    height = min(max(_MATCHES // padded_rows, 1), triton.next_power_of_2(experts))
    _assign[(triton.cdiv(experts, height),)](
        routes, counts, sizes, pairs, rows, experts, top_k, height, padded_rows, **early_launch(routes.device)
    )
    return Assignment(routes, sizes, pairs)


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits, bias, scales, routes, rows, stride,
    PARTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, MEMBERS: tl.constexpr,
    ROWS: tl.constexpr, PADDED_GROUPS: tl.constexpr, PADDED_MEMBERS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A row's experts lie in lanes, in their order, with each group padded to a power of two."""
    await_previous_kernel(EARLY)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    lane = tl.arange(0, PADDED_GROUPS * PADDED_MEMBERS)[None, :]
    group, member = lane // PADDED_MEMBERS, lane % PADDED_MEMBERS
    expert, exists = group * MEMBERS + member, (group < GROUPS) & (member < MEMBERS)
    logit = load_sum(logits + row * stride + expert, rows * stride, (row < rows) & exists, PARTS)
    if SIGMOID:
        score = sigmoid(logit)
        merit = score
    else:
        merit = tl.where(exists, logit, float("-inf"))
        score = tl.exp(merit - tl.max(merit, 1)[:, None])
        score /= tl.sum(score, 1)[:, None]
    if bias is not None:
        merit += tl.load(bias + expert, exists, 0.0)
    merit = tl.where(exists, merit, float("-inf"))
    if GROUPS > 1:
        merit = _within_best_groups(merit, KEPT_GROUPS, PADDED_GROUPS)

    chosen = _choose(merit, exists, TOP_K)
    weight = tl.where(chosen, score, 0.0)
    if RENORMALIZE:
        weight /= tl.sum(weight, 1)[:, None] + 1e-20
    if scales is not None:
        weight *= tl.load(scales + expert, exists, 0.0)
    place = routes + row * (2 * TOP_K) + (tl.cumsum(chosen.to(tl.int32), 1) - 1)
    tl.store(place, expert.to(tl.float32), chosen & (row < rows))
    tl.store(place + TOP_K, weight, chosen & (row < rows))


@triton.jit
def _within_best_groups(merit, KEPT: tl.constexpr, GROUPS: tl.constexpr):
    """`merit`, with -inf outside each row's best groups. Groups of padding are worth -inf and lose any tie."""
    ROWS: tl.constexpr = merit.shape[0]
    by_group = tl.reshape(merit, (ROWS * GROUPS, merit.shape[1] // GROUPS))
    worth = tl.sum(tl.where(_choose(by_group, True, 2), by_group, 0.0), 1)
    kept = _choose(tl.reshape(worth, (ROWS, GROUPS)), True, KEPT)
    return tl.reshape(tl.where(tl.reshape(kept, (ROWS * GROUPS, 1)), by_group, float("-inf")), merit.shape)


@triton.jit
def _choose(merit, exists, COUNT: tl.constexpr):
    """Marks exactly COUNT lanes of each row, among those that exist: the best, and of equal ones the first.

    NaN is the best of all, so that its weight spoils the row and the fault is seen.
    """
    merit = tl.where(merit == merit, merit, float("inf"))
    lane = tl.arange(0, merit.shape[1])[None, :]
    chosen = tl.full(merit.shape, False, tl.int1)
    for _ in range(COUNT):
        free = ~chosen & exists
        best = tl.max(tl.where(free, merit, float("-inf")), 1)[:, None]
        chosen |= lane == tl.min(tl.where(free & (merit == best), lane, merit.shape[1]), 1)[:, None]
    return chosen


@triton.jit(do_not_specialize=["rows"])
def _assign(
    routes, counts, sizes, pairs, rows, experts,
    TOP_K: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Some experts look through all rows. No row names an expert twice."""
    await_previous_kernel(EARLY)
    expert, row = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS), tl.arange(0, ROWS)[None, :]
    real = row < tl.minimum(tl.load(counts), rows)
    pair = tl.full((EXPERTS, ROWS), -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        named = tl.load(routes + row * (2 * TOP_K) + rank, real, -1.0).to(tl.int32)
        pair = tl.where(named == expert[:, None], rank * rows + row, pair)
    found = (pair >= 0).to(tl.int32)
    tl.store(pairs + expert[:, None] * rows + (tl.cumsum(found, 1) - 1), pair, pair >= 0)
    tl.store(sizes + expert, tl.sum(found, 1), expert < experts)
