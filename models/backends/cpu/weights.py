"""All matrices of a program, packed."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from foredraft.models.backends.cpu.packing import Arithmetic, FloatPanels, allocate, padded
from foredraft.models.backends.cpu.quantized.panels import QuantizedPanels
from foredraft.models.program.operations import Embed, Experts, Linear
from foredraft.models.program.program import Program
from foredraft.models.weights.matrix import Matrix, QuantizedMatrix, joined_rows

Panels = FloatPanels | QuantizedPanels
_WEIGHTS_AT_ONCE = 1 << 19  # So that the temporaries stay in the cache.


class _Part(NamedTuple):
    """Neighbouring matrices that are stored alike, and so are multiplied as one."""

    matrices: Sequence[Any]
    panels: Panels


class PackedWeights:
    """The panels of every matrix in a program.

    They share one block of memory, so that small ones get huge pages too. It lives as long as `memory` does.
    """

    def __init__(self, program: Program, arithmetic: Arithmetic) -> None:
        self._dtype, self._arithmetic = program.dtype, arithmetic
        operations = (*program.operations, *program.ingest)
        parts_of = {op: self._divide(op.matrices) for op in operations if isinstance(op, Linear)}
        parts = [part for its_parts in parts_of.values() for part in its_parts]
        self._tables = {part.matrices[0]: part.panels for part in parts if len(part.matrices) == 1}
        for table in (op.table for op in operations if isinstance(op, Embed)):
            if isinstance(table, QuantizedMatrix) and table not in self._tables:
                parts += self._divide([table])
                self._tables[table] = parts[-1].panels
        self.products = {op: [part.panels for part in its_parts] for op, its_parts in parts_of.items()}
        # For each mixture, the parts of its first product and of its second. A part has panels for every expert.
        self.experts: dict[Experts, list[list[list[Panels]]]] = {}
        for op in (op for op in operations if isinstance(op, Experts)):
            stacks = ([expert.up for expert in op.experts], [[expert.down] for expert in op.experts])
            products = [self._divide_alike(stack) for stack in stacks]
            parts += [own for product in products for part in product for own in part]
            self.experts[op] = [[[own.panels for own in part] for part in product] for product in products]
        self.memory = [part.panels for part in parts]
        # Much of the time is the system's, giving out fresh pages. A drafter leaves the other cores to its target.
        _pack(parts, threads=1 if arithmetic is Arithmetic.INT8 else torch.get_num_threads())

    def row_reader(self, table: Matrix) -> Callable[[np.ndarray], np.ndarray]:
        """A function from row numbers to those rows in float32. A table that is also the head is not stored twice."""
        panels = self._tables.get(table)
        if panels and not (isinstance(panels, FloatPanels) and panels.is_rounded):
            return panels.read_rows
        values = table.copy_to(torch.device("cpu"))
        return lambda rows: values.index_select(0, torch.from_numpy(rows)).float().numpy()

    def _divide(self, matrices: Sequence[Matrix]) -> list[_Part]:
        runs = [[matrices[0]]]
        for matrix in matrices[1:]:
            if _are_stored_alike(runs[-1][0], matrix):
                runs[-1].append(matrix)
            else:
                runs.append([matrix])
        return [_Part(run, self._panels(run[0], sum(matrix.outputs for matrix in run))) for run in runs]

    def _divide_alike(self, stack: Sequence[Sequence[Matrix]]) -> list[tuple[_Part, ...]]:
        """Divides each expert's matrices at the same places. Returns, for each part, that of every expert."""
        divided = [self._divide(matrices) for matrices in stack]
        if any(len(parts) > 1 for parts in divided):
            divided = [[self._divide([matrix])[0] for matrix in matrices] for matrices in stack]
        return list(zip(*divided, strict=True))

    def _panels(self, first: Matrix, outputs: int) -> Panels:
        if isinstance(first, QuantizedMatrix):
            return QuantizedPanels(first, outputs)
        is_of_the_programs_type = first.dtype == self._dtype  # A router is float32 in any program.
        arithmetic = self._arithmetic if is_of_the_programs_type else Arithmetic.FLOAT32
        return FloatPanels(outputs, first.inputs, first.dtype, arithmetic)


def _are_stored_alike(one: Matrix, other: Matrix) -> bool:
    if isinstance(one, QuantizedMatrix) and isinstance(other, QuantizedMatrix):
        return QuantizedPanels(one, 1).is_stored_like(QuantizedPanels(other, 1))
    return not isinstance(one, QuantizedMatrix) and not isinstance(other, QuantizedMatrix)


def _pack(parts: Sequence[_Part], threads: int) -> None:
    ends = list(accumulate(part.panels.size for part in parts))
    jobs = []
    for part, memory in zip(parts, np.split(allocate([ends[-1]], np.uint8), ends[:-1]), strict=True):
        part.panels.place(memory)
        step = padded(_WEIGHTS_AT_ONCE // part.panels.inputs + 1)
        jobs += [(part, range(row, row + step)) for row in range(0, part.panels.outputs, step)]

    def pack(part: _Part, rows: range) -> None:
        pieces: list[Any] = joined_rows(part.matrices, rows)
        part.panels.pack(pieces, rows)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(pack, *zip(*jobs, strict=True)))
