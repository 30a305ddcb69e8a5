"""LLVM code for the innermost loops of a quantised product.

One step of a panel is unpacked to a byte for each weight, and then multiplied by all rows, a few at a time. The
unpacked step and the rows' totals stay in the first-level cache. So weights are read and unpacked once, for one row as
for fifty, and each total takes its groups in order.
"""

from functools import partial
from itertools import product

from llvmlite import ir

from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.quantized.dots import Dots
from foredraft.models.backends.cpu.quantized.layout import QUADS, Layout
from foredraft.models.backends.cpu.quantized.product import MAX_PANELS, MAX_ROWS
from foredraft.models.backends.cpu.quantized.rows import CORRECTIONS, SUMS, UNIT, record_bytes
from foredraft.models.backends.cpu.quantized.unpack import Step
from foredraft.models.backends.cpu.quantized.vectors import F16, F32, I8, I32, I64, VectorBuilder
from foredraft.models.backends.cpu.tile import LINE, emit_prefetch
from foredraft.models.weights.quantized import GROUP

_PREFETCH_BYTES = 1536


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
    unpacked = (_FloatStep if layout.codebook.is_e4m3 else _IntegerStep)(b, layout, dots)
    totals, totals_stride = b.room(MAX_PANELS * MAX_ROWS * LINE), b.mul(rows, I64(LINE))  # float32 [panels, rows, 16]
    with b.repeat(b.mul(panels, rows)) as index:
        b.write(b.at(totals, (index, LINE)), ir.VectorType(F32, LANES)(None))

    steps = layout.block // GROUP
    lines_per_step = -(-layout.block_bytes // (steps * LINE))
    with b.repeat(blocks) as block, b.repeat(steps) as step, b.repeat(panels) as panel:
        place = b.at(weights, (panel, panel_stride), (block, layout.block_bytes))
        for line in range(lines_per_step):
            emit_prefetch(b, b.at(place, (step, lines_per_step * LINE), _PREFETCH_BYTES + line * LINE), level=2)
        unpacked.load(place, step)
        step_records = b.at(records, (b.add(b.mul(block, I64(steps)), step), step_stride))
        for first, height in b.cover(rows, dots.height):
            own_totals = b.at(totals, (panel, totals_stride), (first, LINE))
            unpacked.add_to(own_totals, b.at(step_records, (first, record_bytes(layout))), height)

    with b.repeat(panels) as panel, b.repeat(rows) as row:
        total = b.read(b.at(totals, (panel, totals_stride), (row, LINE)), F32, LANES)
        b.write(b.at(out, (row, out_row_stride), (panel, out_panel_stride)), total)


class _UnpackedStep:
    """Room for one step of a panel, and the code that fills it and multiplies by it."""

    def __init__(self, b: VectorBuilder, layout: Layout, dots: Dots) -> None:
        self._b, self._layout, self._dots = b, layout, dots
        self._groups, self._columns = range(GROUP // layout.group), range(0, LANES, dots.lanes)
        self._weights = b.room(GROUP * LANES * 2)
        self._scales, self._negated_offsets = (b.room(len(self._groups) * LINE) for _ in range(2))  # [groups, 16]

    def load(self, block: ir.Value, index: ir.Value) -> None:
        b = self._b
        self._load_weights(block, index)
        for column, group in product(self._columns, self._groups):
            step = Step(b, self._layout, block, index, I64(column), self._dots.lanes)
            b.write(b.at(self._scales, group * LINE + 4 * column), step.scales(group))
            if offsets := step.offsets(group):
                b.write(b.at(self._negated_offsets, group * LINE + 4 * column), b.fneg(offsets))
        b.barrier()

    def add_to(self, totals: ir.Value, records: ir.Value, height: int) -> None:
        """Adds the products with `height` rows' records to their float32 [height, 16]."""
        b, lanes = self._b, self._dots.lanes
        rows = [b.at(records, row * record_bytes(self._layout)) for row in range(height)]
        for group in self._groups:
            sums = self._sums(rows, group)
            for number, record in enumerate(rows):
                unit = None if self._layout.codebook.is_e4m3 else self._field(record, UNIT, F32)
                inputs_sum = self._field(record, SUMS + 4 * group, F32) if self._layout.offsets else None
                for column in self._columns:
                    place, own = b.at(totals, number * LINE + 4 * column), group * LINE + 4 * column
                    scales = b.read(b.at(self._scales, own), F32, lanes)
                    scales = b.fmul(scales, unit) if unit else scales
                    total = b.multiply_add(
                        self._finish(sums[record, column], record, group), scales, b.read(place, F32, lanes)
                    )
                    if inputs_sum:
                        total = b.multiply_add(b.read(b.at(self._negated_offsets, own), F32, lanes), inputs_sum, total)
                    b.write(place, total)
                b.barrier()

    def _field(self, record: ir.Value, place: int, kind: ir.Type) -> ir.Value:
        return self._b.splat(self._b.read(self._b.at(record, place), kind), self._dots.lanes)


class _IntegerStep(_UnpackedStep):
    """The weights are bytes: [quads, 16 outputs, 4 inputs]."""

    def _load_weights(self, block: ir.Value, index: ir.Value) -> None:
        b = self._b
        for column in self._columns:
            step = Step(b, self._layout, block, index, I64(column), self._dots.lanes)
            for quad, codes in enumerate([step.codes(quad) for quad in range(QUADS)]):
                b.write(b.at(self._weights, quad * LINE + 4 * column), self._dots.weights(codes))

    def _sums(self, rows: list[ir.Value], group: int) -> dict[tuple[ir.Value, int], ir.Value]:
        b, dots, quads = self._b, self._dots, self._layout.group // 4
        sums = {}
        for quad in range(group * quads, (group + 1) * quads):
            weights = [
                b.read(b.at(self._weights, quad * LINE + 4 * column), I8, 4 * dots.lanes) for column in self._columns
            ]
            for record in rows:
                inputs = b.reinterpret(self._field(record, 4 * quad, I32), I8)
                start = dots.begin(partial(self._correction, record, group))
                for column, weight in zip(self._columns, weights, strict=True):
                    total = dots.add(sums.get((record, column), start), weight, inputs)
                    sums[record, column] = b.pin(total, dots.constraint)
        return sums

    def _finish(self, total: ir.Value, record: ir.Value, group: int) -> ir.Value:
        exact = self._dots.finish(total, partial(self._correction, record, group))
        return self._b.sitofp(exact, ir.VectorType(F32, self._dots.lanes))

    def _correction(self, record: ir.Value, group: int, number: int) -> ir.Value:
        return self._field(record, CORRECTIONS + 8 * group + 4 * number, I32)


class _FloatStep(_UnpackedStep):
    """The weights are float16: [inputs, 16 outputs]."""

    def _load_weights(self, block: ir.Value, index: ir.Value) -> None:
        step = Step(self._b, self._layout, block, index, I64(0), LANES)
        for column in range(GROUP):
            self._b.write(self._b.at(self._weights, 2 * LANES * column), step.halves(column))

    def _sums(self, rows: list[ir.Value], group: int) -> dict[tuple[ir.Value, int], ir.Value]:
        b, lanes, size = self._b, self._dots.lanes, self._layout.group
        floats = ir.VectorType(F32, lanes)
        sums = dict.fromkeys(product(rows, self._columns), floats(None))
        for index in range(group * size, (group + 1) * size):
            halves = [b.read(b.at(self._weights, 2 * (LANES * index + column)), F16, lanes) for column in self._columns]
            weights = [b.fpext(half, floats) for half in halves]
            for record in rows:
                value = self._field(record, 4 * index, F32)
                for column, weight in zip(self._columns, weights, strict=True):
                    total = b.multiply_add(value, weight, sums[record, column])
                    sums[record, column] = b.pin(total, self._dots.constraint)
        return sums

    def _finish(self, total: ir.Value, record: ir.Value, group: int) -> ir.Value:
        return total
