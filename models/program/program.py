"""A whole model as operations, and what every pass over them needs to know."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from foredraft.decoding.batch import PAGE_SIZE, StateSizes
from foredraft.models.program.operations import Attention, Input, Operation, Recurrent, TopK, Wanted
from foredraft.models.program.rotations import Rotations
from foredraft.models.runner import Shape, Sliding


class Plane(NamedTuple):
    """One attention's part of the KV cache."""

    kv_heads: int
    head_size: int
    slides: bool  # Whether no row looks further back in it than the program's `window`.

    @property
    def values_per_page(self) -> int:
        return 2 * self.kv_heads * PAGE_SIZE * self.head_size


@dataclass(frozen=True)
class Program:
    shape: Shape
    dtype: torch.dtype  # Of the matrices.
    operations: tuple[Operation, ...]  # In the order that they run. The last one is the output.
    layer_outputs: tuple[Operation, ...]  # What a drafter may tap.
    features: Operation | None = None  # A second output, for every row.
    # What runs instead for a batch that brings features in place of tokens. It fills the cache and has no output.
    ingest: tuple[Operation, ...] = ()
    rotations: tuple[Rotations, ...] = ()  # What its attentions' tables were computed from.

    @property
    def output(self) -> Operation:
        return self.operations[-1]

    @property
    def gives_logits(self) -> bool:
        """Whether its output can be sampled. Some drafters give only their candidates."""
        return not any(isinstance(operation, TopK) for operation in self.operations)

    @property
    def input_width(self) -> int:
        """The width of the features that a batch may bring, or 0."""
        return next((op.width for op in (*self.ingest, *self.operations) if isinstance(op, Input)), 0)

    @property
    def attentions(self) -> list[Attention]:
        return [operation for operation in self.operations if isinstance(operation, Attention)]

    @property
    def planes(self) -> list[Plane]:
        by_number = {attention.plane: attention.heads for attention in self.attentions}
        whole = {attention.plane for attention in self.attentions if not (attention.window and attention.causal)}
        return [Plane(heads.kv, heads.size, number not in whole) for number, heads in sorted(by_number.items())]

    @property
    def window(self) -> int:
        """The widest of its sliding windows, or 0."""
        return max((attention.window or 0 for attention in self.attentions), default=0)

    @property
    def page_bytes(self) -> int:
        """The size of one page in all planes, with keys and values in `dtype`."""
        return sum(plane.values_per_page for plane in self.planes) * self.dtype.itemsize

    @property
    def sliding(self) -> Sliding:
        """The sliding planes' window, and their part of `page_bytes`."""
        values = sum(plane.values_per_page for plane in self.planes if plane.slides)
        return Sliding(self.window, values * self.dtype.itemsize)

    @property
    def state_planes(self) -> list[StateSizes]:
        """The floats of each recurrent operation, by its `plane`."""
        return [operation.floats for operation in self.operations if isinstance(operation, Recurrent)]

    @property
    def state_bytes(self) -> StateSizes:
        return StateSizes(*(4 * sum(floats) for floats in zip(*self.state_planes, strict=True)))

    @property
    def wanted(self) -> Wanted:
        """The operation from which on only the wanted rows are computed."""
        return next(operation for operation in self.operations if isinstance(operation, Wanted))

    def rewrite(self, substitute: Callable[[Operation, tuple[Operation, ...]], Sequence[Operation]]) -> "Program":
        """The program with each operation replaced by a few others, of which the last stands for it from then on.

        `substitute` is given the old operation and what stands for its inputs.
        """
        standing_for: dict[Operation, Operation] = {}
        operations: list[Operation] = []
        for old in self.operations:
            operations += substitute(old, tuple(standing_for[source] for source in old.inputs))
            standing_for[old] = operations[-1]
        return replace(
            self,
            operations=tuple(operations),
            layer_outputs=tuple(standing_for[output] for output in self.layer_outputs),
            features=self.features and standing_for[self.features],
        )


def readers(operations: Sequence[Operation]) -> dict[Operation, list[Operation]]:
    """For each operation, those that take it as an input, in order."""
    found: dict[Operation, list[Operation]] = {operation: [] for operation in operations}
    for operation in operations:
        for source in operation.inputs:
            found[source].append(operation)
    return found
