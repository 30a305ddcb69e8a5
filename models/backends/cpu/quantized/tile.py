"""LLVM code for the innermost loops of a quantised product.

A *tile* multiplies a few rows by one step of a panel, with its sums in registers. The rows' totals stay in the
first-level cache, and each takes its groups in order. For several tiles, the step is unpacked only once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import product

from llvmlite import ir

from foredraft.models.backends.cpu.machine import LANES, STREAMS
from foredraft.models.backends.cpu.quantized.dots import Dots
from foredraft.models.backends.cpu.quantized.layout import QUADS, Layout
from foredraft.models.backends.cpu.quantized.product import MAX_PANELS, MAX_ROWS
from foredraft.models.backends.cpu.quantized.rows import CORRECTIONS, SUMS, UNIT, record_bytes
from foredraft.models.backends.cpu.quantized.unpack import Step
from foredraft.models.backends.cpu.tile import LINE
from foredraft.models.backends.cpu.vectors import F16, F32, I8, I32, I64, VectorBuilder, like
from foredraft.models.weights.quantized import GROUP

Weights = Callable[[int, int], ir.Value]  # From the number of a unit of inputs and a first output, to a register.
Sums = dict[tuple[ir.Value, int], ir.Value]  # By a row's record and a first output.


def multiply(
    b: VectorBuilder,
    layout: Layout,
    dots: Dots,
    records: ir.Value,
    step_stride: ir.Value,
    rows: ir.Value,
    weights: ir.Value,
    panel_stride: ir.Value,
    panels: ir.Value,
    blocks: ir.Value,
    out: ir.Value,
    out_row_stride: ir.Value,
    out_panel_stride: ir.Value,
) -> None:
    """Multiplies up to MAX_ROWS rows, whose records of one step are neighbours, by up to MAX_PANELS panels."""
    tiles = (_FloatTiles if layout.codebook.is_e4m3 else _IntegerTiles)(b, layout, dots)
    totals, totals_stride = b.room(MAX_PANELS * MAX_ROWS * LINE), b.mul(rows, I64(LINE))  # float32 [panels, rows, 16]
    with b.repeat(b.mul(panels, rows)) as index:
        b.write(b.at(totals, (index, LINE)), ir.VectorType(F32, LANES)(None))

    steps = layout.block // GROUP
    lines_per_step = -(-layout.block_bytes // (steps * LINE))
    with b.repeat(blocks) as block, b.repeat(steps) as step, b.repeat(panels) as panel:
        place = b.at(weights, (panel, panel_stride), (block, layout.block_bytes))
        for line in range(lines_per_step):
            b.prefetch(b.at(place, (step, lines_per_step * LINE), STREAMS.ahead + line * LINE), level=2)
        step_records = b.at(records, (b.add(b.mul(block, I64(steps)), step), step_stride))
        tiles.add_step(place, step, step_records, rows, b.at(totals, (panel, totals_stride)))

    with b.repeat(panels) as panel, b.repeat(rows) as row:
        total = b.read(b.at(totals, (panel, totals_stride), (row, LINE)), F32, LANES)
        b.write(b.at(out, (row, out_row_stride), (panel, out_panel_stride)), total)


class _Tiles(ABC):
    """Emits the tiles of every height. A *unit* is as many inputs as one instruction multiplies."""

    unit: int
    element: ir.Type  # Of an unpacked weight.

    def __init__(self, b: VectorBuilder, layout: Layout, dots: Dots) -> None:
        self._b, self._layout, self._dots = b, layout, dots
        self._groups, self._columns = range(GROUP // layout.group), range(0, LANES, dots.lanes)
        self._unpacked = b.room(GROUP * LANES * 2)  # [units, 16 outputs, unit]
        self._scales, self._negated_offsets = (b.room(len(self._groups) * LINE) for _ in range(2))  # [groups, 16]

    def add_step(self, block: ir.Value, index: ir.Value, records: ir.Value, rows: ir.Value, totals: ir.Value) -> None:
        """Adds the products of a block's step with the rows' records to their float32 [rows, 16]."""
        b, dots = self._b, self._dots
        steps = {column: Step(b, self._layout, block, index, I64(column), dots.lanes) for column in self._columns}
        for (column, step), group in product(steps.items(), self._groups):
            b.write(b.at(self._scales, group * LINE + 4 * column), step.scales(group))
            if offsets := step.offsets(group):
                b.write(b.at(self._negated_offsets, group * LINE + 4 * column), b.fneg(offsets))

        def unpack(unit: int, column: int) -> ir.Value:
            return self._unpack(steps[column], unit)

        def cover_rows(weights: Weights) -> None:
            b.barrier()
            for first, height in b.cover(rows, dots.height):
                own = [b.at(records, (b.add(first, I64(row)), record_bytes(self._layout))) for row in range(height)]
                self._add_tile(weights, own, b.at(totals, (first, LINE)))

        with b.if_else(b.icmp_signed("<=", rows, I64(dots.height))) as (one_tile, several):
            with one_tile:
                cover_rows(unpack)
            with several:
                cover_rows(self._stored(unpack))

    def _stored(self, weights: Weights) -> Weights:
        """Stores all the weights, and returns what reads them back."""
        b, kind = self._b, ir.VectorType(self.element, self.unit * self._dots.lanes)

        def place(unit: int, column: int) -> ir.Value:
            return b.gep(
                b.bitcast(self._unpacked, kind.as_pointer()), [I64((unit * LANES + column) // self._dots.lanes)]
            )

        for key in product(range(GROUP // self.unit), self._columns):
            b.store(weights(*key), place(*key))
        return lambda unit, column: b.load(place(unit, column))

    def _add_tile(self, weights: Weights, records: list[ir.Value], totals: ir.Value) -> None:
        b, lanes, units = self._b, self._dots.lanes, self._layout.group // self.unit
        for group in self._groups:
            sums: Sums = {}
            for unit in range(group * units, (group + 1) * units):
                registers = {column: weights(unit, column) for column in self._columns}
                for record in records:
                    self._add_unit(sums, registers, record, group, unit)

            for row, record in enumerate(records):
                inputs_unit = None if self._layout.codebook.is_e4m3 else self._field(record, UNIT, F32)
                inputs_sum = self._field(record, SUMS + 4 * group, F32) if self._layout.offsets else None
                for column in self._columns:
                    place, own = b.at(totals, row * LINE + 4 * column), group * LINE + 4 * column
                    scales = b.read(b.at(self._scales, own), F32, lanes)
                    if inputs_unit:
                        scales = b.fmul(scales, inputs_unit)
                    finished = self._finish(sums[record, column], record, group)
                    total = b.multiply_add(finished, scales, b.read(place, F32, lanes))
                    if inputs_sum:
                        total = b.multiply_add(b.read(b.at(self._negated_offsets, own), F32, lanes), inputs_sum, total)
                    b.write(place, total)
                b.barrier()

    def _field(self, record: ir.Value, place: int, kind: ir.Type) -> ir.Value:
        return self._b.splat(self._b.read(self._b.at(record, place), kind), self._dots.lanes)

    @abstractmethod
    def _unpack(self, step: Step, unit: int) -> ir.Value: ...

    @abstractmethod
    def _add_unit(self, sums: Sums, weights: dict[int, ir.Value], record: ir.Value, group: int, unit: int) -> None:
        """Adds one row's products to its sums, or begins them."""

    @abstractmethod
    def _finish(self, total: ir.Value, record: ir.Value, group: int) -> ir.Value:
        """A whole group's sum in float32."""


class _IntegerTiles(_Tiles):
    unit, element = GROUP // QUADS, I8

    def _unpack(self, step: Step, unit: int) -> ir.Value:
        return self._dots.weights(step.codes(unit))

    def _add_unit(self, sums: Sums, weights: dict[int, ir.Value], record: ir.Value, group: int, unit: int) -> None:
        b, dots = self._b, self._dots
        inputs = b.reinterpret(self._field(record, 4 * unit, I32), I8)
        start = dots.begin(partial(self._correction, record, group))
        for column, register in weights.items():
            sums[record, column] = b.pin(dots.add(sums.get((record, column), start), register, inputs), dots.constraint)

    def _finish(self, total: ir.Value, record: ir.Value, group: int) -> ir.Value:
        exact = self._dots.finish(total, partial(self._correction, record, group))
        return self._b.sitofp(exact, like(exact, F32))

    def _correction(self, record: ir.Value, group: int, number: int) -> ir.Value:
        return self._field(record, CORRECTIONS + 8 * group + 4 * number, I32)


class _FloatTiles(_Tiles):
    unit, element = 1, F16

    def _unpack(self, step: Step, unit: int) -> ir.Value:
        return step.halves(unit)

    def _add_unit(self, sums: Sums, weights: dict[int, ir.Value], record: ir.Value, group: int, unit: int) -> None:
        b, value = self._b, self._field(record, 4 * unit, F32)
        for column, halves in weights.items():
            total = b.multiply_add(value, b.fpext(halves, value.type), sums.get((record, column), value.type(None)))
            sums[record, column] = b.pin(total, self._dots.constraint)

    def _finish(self, total: ir.Value, record: ir.Value, group: int) -> ir.Value:
        return total
