"""Tensor parallelism, as a pass from a whole model's program to one rank's.

An attention, an activation, a scan or a convolution stands between two matrix products, perhaps with gates and norms
of single heads on the way. That is a *block*. A rank takes some of its heads or units: those rows of the matrices
before it, and those columns of the matrix after it. Its result is then a part of a sum over the ranks, as is that of
its units of the experts. The product that gives the logits is cut by rows, and joined again.

Everything else is whole on every rank, and so is a recurrent block whose norm spans the heads of several ranks.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.program import operations as ops
from foredraft.models.program import shares
from foredraft.models.program.operations import Linear, Operation
from foredraft.models.program.program import Program, readers
from foredraft.models.program.shares import Columns, Rank, Share
from foredraft.models.weights.matrix import FloatMatrix, joined_rows

Readers = dict[Operation, list[Operation]]


class _IndivisibleError(Exception):
    pass


def shard(name: str, program: Program, rank: int, ranks: int) -> Program:
    """The program of `rank`. All ranks run theirs together, and each gets the whole model's output."""
    refusal = f"tensor_parallel is {ranks}, but {name} cannot be divided so"
    if (fewest := min(attention.heads.queries for attention in program.attentions)) < ranks:
        raise StartupError(f"{refusal}: it has only {fewest} attention heads")
    read_by, own = readers(program.operations), Rank(rank, ranks)
    cut: dict[Operation, Operation] = {}  # What stands for each operation of a block.
    partial_inputs: dict[Operation, range] = {}  # For the product that ends one.
    for op in program.operations:
        try:
            # A block is divided on all ranks or on none.
            blocks = [_Block(op, share, read_by) for share in _shares(op, read_by, ranks)]
        except _IndivisibleError:
            if isinstance(op, ops.Recurrent):
                continue
            raise StartupError(
                f"{refusal}: its {type(op).__name__} does not stand alone between two matrix products"
            ) from None
        if blocks:
            cut |= blocks[rank].cut
            partial_inputs |= blocks[rank].partial_inputs
    if cut.keys() & partial_inputs.keys():
        raise StartupError(f"{refusal}: one matrix product ends a block and begins the next")

    def substitute(old: Operation, inputs: tuple[Operation, ...]) -> Sequence[Operation]:
        new = replace(cut.get(old, old), inputs=inputs)
        if isinstance(new, ops.Experts):
            part: Operation = shares.cut_experts(new, own)
        elif isinstance(new, Linear) and old in partial_inputs:
            part = _cut_inputs(new, partial_inputs[old], keeps_bias=rank == 0)
        elif isinstance(new, Linear) and old.inputs[0] is program.wanted:
            part = _cut_head(new, rank, ranks)
            return [part, ops.JoinRanks((part,), new.width)]
        else:
            return [new]
        return [part, ops.SumRanks((part,), part.width)]

    return program.rewrite(substitute)


def _shares(op: Operation, read_by: Readers, count: int) -> list[Share]:
    """Each rank's share, if `op` is the heart of a block."""
    ranks = [Rank(number, count) for number in range(count)]
    match op:
        case ops.Attention():
            return [shares.share_of_attention(op, rank) for rank in ranks]
        case ops.Activate():
            return [shares.share_of_activation(op, rank) for rank in ranks]
        case ops.Scan() if op.heads.values >= count:
            return [shares.share_of_scan(op, rank) for rank in ranks]
        case ops.Conv() if not any(isinstance(reader, ops.Scan) for reader in read_by[op]):
            return [shares.share_of_conv(op, rank) for rank in ranks]
    return []


class _Block:
    """One rank's part of a block, found by following its heart's columns to the products on both sides."""

    def __init__(self, heart: Operation, share: Share, read_by: Readers) -> None:
        self._read_by = read_by
        self.cut = {heart: share.operation}
        self.partial_inputs: dict[Operation, range] = {}
        for source, kept in zip(heart.inputs, share.reads, strict=True):
            self._follow_back(source, kept)
        self._follow_on(heart, share.gives)

    def _follow_back(self, op: Operation, kept: Columns) -> None:
        """Has `op` compute only these columns."""
        if len(self._read_by[op]) > 1 or not isinstance(op, Linear | ops.Conv | ops.Gate):
            raise _IndivisibleError
        if isinstance(op, Linear):
            self.cut[op] = _cut_outputs(op, kept)
            return
        self.cut[op] = shares.cut_conv(op, kept) if isinstance(op, ops.Conv) else replace(op, width=sum(map(len, kept)))
        for source in op.inputs:
            if source.width == op.width:  # One gate for the whole row is needed by every rank.
                self._follow_back(source, kept)

    def _follow_on(self, op: Operation, kept: range) -> None:
        """Has what reads `op` make do with these columns of it."""
        for reader in self._read_by[op]:
            if isinstance(reader, Linear):
                self.partial_inputs[reader] = kept
                continue
            if isinstance(reader, ops.Gate) and reader.inputs[0] is op:
                self.cut[reader] = replace(reader, width=len(kept))
                if reader.inputs[1].width == op.width:
                    self._follow_back(reader.inputs[1], [kept])
            elif isinstance(reader, ops.Norm) and _holds_whole_groups(kept, run := reader.width // reader.groups):
                weight = shares.take(reader.weight, [kept])
                self.cut[reader] = replace(reader, width=len(kept), weight=weight, groups=len(kept) // run)
            else:
                raise _IndivisibleError
            self._follow_on(reader, kept)


def _holds_whole_groups(kept: range, size: int) -> bool:
    return kept.start % size == kept.stop % size == 0


def _cut_outputs(linear: Linear, kept: Columns) -> Linear:
    matrices = tuple(piece for rows in kept for piece in joined_rows(linear.matrices, rows))
    bias = None if linear.bias is None else shares.take(linear.bias, kept)
    return replace(linear, width=sum(matrix.outputs for matrix in matrices), matrices=matrices, bias=bias)


def _cut_inputs(linear: Linear, kept: range, keeps_bias: bool) -> Linear:
    """The product with only the inputs `kept`. The bias must count once in the sum over the ranks."""
    matrices = tuple(matrix.columns(kept) for matrix in linear.matrices)
    return replace(linear, matrices=matrices, bias=linear.bias if keeps_bias else None)


def _cut_head(linear: Linear, rank: int, ranks: int) -> Linear:
    """A rank's rows of the head. Every rank's part has the same width, so the last is filled up with zeros."""
    width = math.ceil(linear.width / ranks)
    part, whole = _cut_outputs(linear, [range(rank * width, (rank + 1) * width)]), linear.matrices[0]
    padding = FloatMatrix(torch.zeros(width - part.width, whole.inputs), whole.dtype)
    bias = None if part.bias is None else torch.cat([part.bias, part.bias.new_zeros(padding.outputs)])
    return replace(
        part, width=width, matrices=(*part.matrices, padding) if padding.outputs else part.matrices, bias=bias
    )
