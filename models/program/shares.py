"""One rank's part of each operation that has heads, units or columns to divide."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from foredraft.models.program import operations as ops
from foredraft.models.weights.matrix import joined_rows

_UNITS_PER_BLOCK = 128  # An MLP is cut at multiples of this where it can be, which keeps the kernels' tiles full.

Columns = list[range]


class Share(NamedTuple):
    operation: ops.Operation  # At that smaller size.
    reads: list[Columns]  # Of each input of the whole operation,
    gives: range  # and of its result.


class Rank(NamedTuple):
    number: int
    of: int

    def part(self, whole: range) -> range:
        return whole[self.number * len(whole) // self.of : (self.number + 1) * len(whole) // self.of]


def share_of_attention(attention: ops.Attention, rank: Rank) -> Share:
    heads = attention.heads
    queries, kv = _heads(heads.queries, heads.kv, rank)
    sinks = None if attention.sinks is None else take(attention.sinks, [queries])
    own_heads = heads._replace(queries=len(queries), kv=len(kv))
    own = replace(attention, width=len(queries) * heads.size, heads=own_heads, sinks=sinks)
    reads = [_columns(queries, heads.size)]
    if not attention.shares:
        reads += [_columns(kv, heads.size, before * heads.size) for before in (heads.queries, heads.queries + heads.kv)]
    return Share(own, [reads], reads[0])


def share_of_scan(scan: ops.Scan, rank: Rank) -> Share:
    heads, key_width = scan.heads, scan.heads.keys * scan.heads.key_size
    values, keys = _heads(heads.values, heads.keys, rank)
    own = replace(
        scan,
        width=len(values) * heads.value_size,
        heads=heads._replace(keys=len(keys), values=len(values)),
        rates=take(scan.rates, [values]),
        step_bias=take(scan.step_bias, [values]),
        skip=None if scan.skip is None else take(scan.skip, [values]),
    )
    qkv = [_columns(keys, heads.key_size, start) for start in (0, key_width)]
    qkv.append(_columns(values, heads.value_size, 2 * key_width))
    raw = [values, _columns(values, 1, heads.values)] if scan.delta_rule else [values]
    return Share(own, [qkv, raw], _columns(values, heads.value_size))


def share_of_activation(activate: ops.Activate, rank: Rank) -> Share:
    reads = _units(activate.width, activate.gated, rank)
    return Share(replace(activate, width=len(reads[0])), [reads], reads[0])


def share_of_conv(conv: ops.Conv, rank: Rank) -> Share:
    kept = _units(conv.width, gated=False, rank=rank)
    return Share(cut_conv(conv, kept), [kept], kept[0])


def cut_experts(mixture: ops.Experts, rank: Rank) -> ops.Experts:
    """Some units of every expert, so that ranks are equally busy. The last bias must count once in their sum."""
    rows = _units(mixture.units, mixture.gated, rank)
    experts = (
        ops.Expert(
            tuple(piece for kept in rows for piece in joined_rows(up, kept)),
            down.columns(rows[0]),
            None if up_bias is None else take(up_bias, rows),
            None if rank.number else down_bias,
        )
        for up, down, up_bias, down_bias in mixture.experts
    )
    return replace(mixture, experts=tuple(experts))


def cut_conv(conv: ops.Conv, kept: Columns) -> ops.Conv:
    weight, bias = take(conv.weight, kept), None if conv.bias is None else take(conv.bias, kept)
    return replace(conv, width=weight.shape[1], weight=weight, bias=bias)


def take(values: torch.Tensor, kept: Columns) -> torch.Tensor:
    return torch.cat([values[..., columns.start : columns.stop] for columns in kept], -1)


def _heads(many: int, few: int, rank: Rank) -> tuple[range, range]:
    """A rank's heads, where `many` of one kind share `few` of another. It holds all that its own heads share."""
    sharing = many // few
    if few >= rank.of:
        shared = rank.part(range(few))
        return _columns(shared, sharing), shared
    # Several ranks hold a copy of one shared head, and divide those that share it.
    holders = [Rank(head, few).part(range(rank.of)) for head in range(few)]
    head = next(head for head, holding in enumerate(holders) if rank.number in holding)
    shared = range(head, head + 1)
    return Rank(holders[head].index(rank.number), len(holders[head])).part(_columns(shared, sharing)), shared


def _units(width: int, gated: bool, rank: Rank) -> Columns:
    """A rank's units, and if they are gated their places in the second half too."""
    block = math.gcd(width, _UNITS_PER_BLOCK)
    if width < block * rank.of:
        block = 1
    blocks = rank.part(range(width // block))
    return [_columns(blocks, block, start) for start in ((0, width) if gated else (0,))]


def _columns(heads: range, size: int, start: int = 0) -> range:
    return range(start + heads.start * size, start + heads.stop * size)
