"""Tensor parallelism, as a pass from a whole model's program to one rank's.

An attention or an activation stands between two matrix products. A rank takes some of its heads or units: those rows
of the first product's matrices, and those columns of the second's. Its result is then a part of a sum over the ranks.
The product that gives the logits is cut by rows, and joined again. Everything else is whole on every rank.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.program.operations import Activate, Attention, JoinRanks, Linear, Operation, SumRanks
from foredraft.models.program.program import Program, readers
from foredraft.models.weights.matrix import FloatMatrix, joined_rows

_UNITS_PER_BLOCK = 128  # An MLP is cut at multiples of this where it can be, which keeps the kernels' tiles full.


class _Share(NamedTuple):
    """One rank's part of an attention or an activation."""

    operation: Operation  # At that smaller size.
    reads: list[range]  # Columns of the whole operation's input,
    gives: range  # and of its result.


def shard(name: str, program: Program, rank: int, ranks: int) -> Program:
    """The program of `rank`. All ranks run theirs together, and each gets the whole model's output."""
    if reason := _obstacle(program, ranks):
        raise StartupError(f"tensor_parallel is {ranks}, but {name} cannot be divided so: {reason}")
    shares: dict[Operation, _Share] = {}
    for operation in program.operations:
        if isinstance(operation, Attention):
            shares[operation] = _share_of_heads(operation, rank, ranks)
        elif isinstance(operation, Activate):
            shares[operation] = _share_of_units(operation, rank, ranks)
    feeding = {operation.inputs[0]: share for operation, share in shares.items()}

    def substitute(old: Operation, inputs: tuple[Operation, ...]) -> Sequence[Operation]:
        if old in shares:
            return [replace(shares[old].operation, inputs=inputs)]
        new = replace(old, inputs=inputs)
        if not isinstance(new, Linear):
            return [new]
        if old in feeding:
            return [_cut_outputs(new, feeding[old].reads)]
        if old.inputs[0] in shares:
            part = _cut_inputs(new, shares[old.inputs[0]].gives, keeps_bias=rank == 0)
            return [part, SumRanks((part,), part.width)]
        if old.inputs[0] is program.wanted:
            part = _cut_head(new, rank, ranks)
            return [part, JoinRanks((part,), new.width)]
        return [new]

    return program.rewrite(substitute)


def _obstacle(program: Program, ranks: int) -> str | None:
    """Why the program cannot be divided among so many ranks, if it cannot."""
    if (fewest := min(attention.heads.queries for attention in program.attentions)) < ranks:
        return f"it has only {fewest} attention heads"
    read_by = readers(program.operations)
    for operation in program.operations:
        if isinstance(operation, Attention | Activate):
            (source,) = operation.inputs
            between_products = all(isinstance(neighbour, Linear) for neighbour in (source, *read_by[operation]))
            if not between_products or len(read_by[source]) > 1:
                return f"its {type(operation).__name__} does not stand alone between two matrix products"
    return None


def _share_of_heads(attention: Attention, rank: int, ranks: int) -> _Share:
    """The shares need not be equal. A query head is always on a rank that holds its KV head."""
    heads = attention.heads
    sharing = heads.queries // heads.kv
    if heads.kv >= ranks:
        kv = _part(range(heads.kv), rank, ranks)
        queries = range(kv.start * sharing, kv.stop * sharing)
    else:  # Several ranks hold a copy of one KV head, and divide its queries.
        holders = [_part(range(ranks), head, heads.kv) for head in range(heads.kv)]
        head = next(head for head, holding in enumerate(holders) if rank in holding)
        kv = range(head, head + 1)
        queries = _part(range(head * sharing, (head + 1) * sharing), holders[head].index(rank), len(holders[head]))

    def columns(kept: range, heads_before: int) -> range:
        return range((heads_before + kept.start) * heads.size, (heads_before + kept.stop) * heads.size)

    own = replace(attention, width=len(queries) * heads.size, heads=heads._replace(queries=len(queries), kv=len(kv)))
    reads = [columns(queries, 0), columns(kv, heads.queries), columns(kv, heads.queries + heads.kv)]
    return _Share(own, reads, columns(queries, 0))


def _share_of_units(activate: Activate, rank: int, ranks: int) -> _Share:
    block = math.gcd(activate.width, _UNITS_PER_BLOCK)
    if activate.width < block * ranks:
        block = 1
    blocks = _part(range(activate.width // block), rank, ranks)
    units = range(blocks.start * block, blocks.stop * block)
    ups = range(activate.width + units.start, activate.width + units.stop)
    return _Share(replace(activate, width=len(units)), [units, ups] if activate.gated else [units], units)


def _part(whole: range, index: int, count: int) -> range:
    return whole[index * len(whole) // count : (index + 1) * len(whole) // count]


def _cut_outputs(linear: Linear, kept: Sequence[range]) -> Linear:
    matrices = tuple(piece for rows in kept for piece in joined_rows(linear.matrices, rows))
    bias = None if linear.bias is None else torch.cat([linear.bias[rows.start : rows.stop] for rows in kept])
    return replace(linear, width=sum(matrix.outputs for matrix in matrices), matrices=matrices, bias=bias)


def _cut_inputs(linear: Linear, kept: range, keeps_bias: bool) -> Linear:
    """The bias must count once in the sum over the ranks."""
    matrices = tuple(matrix.columns(kept) for matrix in linear.matrices)
    return replace(linear, matrices=matrices, bias=linear.bias if keeps_bias else None)


def _cut_head(linear: Linear, rank: int, ranks: int) -> Linear:
    """Every rank's part has the same width, so the last is filled up with zeros."""
    width = math.ceil(linear.width / ranks)
    part, whole = _cut_outputs(linear, [range(rank * width, (rank + 1) * width)]), linear.matrices[0]
    padding = FloatMatrix(torch.zeros(width - part.width, whole.inputs), whole.dtype)
    bias = None if part.bias is None else torch.cat([part.bias, part.bias.new_zeros(padding.outputs)])
    return replace(
        part, width=width, matrices=(*part.matrices, padding) if padding.outputs else part.matrices, bias=bias
    )
