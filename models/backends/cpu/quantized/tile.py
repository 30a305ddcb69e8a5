"""The three functions that are compiled for each layout: to round a row, to multiply, and to read a row of weights.

The product takes one step of weights into registers, and then goes through all of its rows, whose sums stay in the
first-level cache. So weights are read and unpacked once for one row as for fifty, by the very same instructions.
"""

from llvmlite import ir

from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.quantized.dots import LARGEST_INPUT, Dots
from foredraft.models.backends.cpu.quantized.layout import QUADS, Layout
from foredraft.models.backends.cpu.quantized.product import MAX_PANELS, MAX_ROWS
from foredraft.models.backends.cpu.quantized.unpack import Step
from foredraft.models.backends.cpu.quantized.vectors import F32, I8, I32, I64, VectorBuilder, each, like
from foredraft.models.backends.cpu.tile import LINE, emit_prefetch
from foredraft.models.weights.quantized import GROUP

# A row's 32 inputs of one step are a *record* of one cache line. After their int8 codes come, at these places:
_SCALE = 32  # float32: what one unit of those codes is worth.
_STARTS = 36  # int32 for each group: the sum of its codes, times minus the weights' bias.
_SUMS = 44  # float32 for each group: the sum of its codes, times their scale.
_LEAST_PEAK = 2.0**-100  # Below it, a step's inputs count as zeros.
_PREFETCH_BYTES = 1536
_FLOATS_AT_ONCE = 8  # How many inputs' weights the registers hold, where the codes are floats.


def record_bytes(layout: Layout) -> int:
    """Where the codes are floats, the inputs are not rounded, and a record is just their float32."""
    return 4 * GROUP if layout.codebook.is_e4m3 else LINE


class Emitter:
    """Each public method emits the body of one function, whose arguments are all 64-bit integers."""

    def __init__(self, builder: VectorBuilder, layout: Layout, dots: Dots) -> None:
        self._b, self._layout, self._dots, self._lanes = builder, layout, dots, dots.lanes
        self._groups = GROUP // layout.group  # In a step.

    def round_row(self, row: ir.Value, sources: ir.Value, steps: ir.Value, records: ir.Value, stride: ir.Value) -> None:
        """Writes a record for each step of the float32 `row`, `stride` bytes apart."""
        b = self._b
        with b.repeat(steps) as step:
            if self._layout.gathers:
                values = self._gather(row, b.read(b.at(sources, (step, 4 * GROUP)), I32, GROUP))
            else:
                values = b.read(b.at(row, (step, 4 * GROUP)), F32, GROUP)
            record = b.at(records, (step, stride))
            if self._layout.codebook.is_e4m3:
                b.write(record, values)
            else:
                self._round(values, record)

    def multiply(
        self,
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
        b, layout, lanes = self._b, self._layout, self._lanes
        room = b.alloca(I8, MAX_PANELS * MAX_ROWS * LINE)  # float32 [panels, rows, 16]
        room.align = LINE
        totals_stride, steps = b.mul(rows, I64(LINE)), layout.block // GROUP
        with b.repeat(b.mul(panels, rows)) as index:
            b.write(b.at(room, (index, LINE)), ir.VectorType(F32, LANES)(None))

        with b.repeat(blocks) as block, b.repeat(steps) as step, b.repeat(panels) as panel:
            place = b.at(weights, (panel, panel_stride), (block, layout.block_bytes))
            lines = -(-layout.block_bytes // (steps * LINE))
            for line in range(lines):
                emit_prefetch(b, b.at(place, (step, lines * LINE), _PREFETCH_BYTES + line * LINE), level=2)
            inputs = b.at(records, (b.add(b.mul(block, I64(steps)), step), step_stride))
            add_step = self._add_floats if layout.codebook.is_e4m3 else self._add_integers
            for first in range(0, LANES, lanes):
                totals = b.at(room, (panel, totals_stride), 4 * first)
                add_step(Step(b, layout, place, step, I64(first), lanes), inputs, rows, totals)

        with b.repeat(panels) as panel, b.repeat(rows) as row:
            total = b.read(b.at(room, (panel, totals_stride), (row, LINE)), F32, LANES)
            b.write(b.at(out, (row, out_row_stride), (panel, out_panel_stride)), total)

    def read_row(self, panel: ir.Value, output: ir.Value, blocks: ir.Value, out: ir.Value) -> None:
        """Writes the float32 weights of one of a panel's outputs."""
        b, layout = self._b, self._layout
        lane = b.urem(output, I64(self._lanes))
        with b.repeat(blocks) as block, b.repeat(layout.block // GROUP) as index:
            step = Step(b, layout, b.at(panel, (block, layout.block_bytes)), index, b.sub(output, lane), self._lanes)
            target = b.at(out, (block, 4 * layout.block), (index, 4 * GROUP))
            for quad in range(QUADS):
                group = 4 * quad // layout.group
                scale = b.splat(b.extract_element(step.scales(group), lane), 4)
                weights = b.fmul(self._levels_of_lane(step, quad, lane), scale)
                if offsets := step.offsets(group):
                    weights = b.fsub(weights, b.splat(b.extract_element(offsets, lane), 4))
                b.write(b.at(target, 16 * quad), weights)

    def _gather(self, row: ir.Value, sources: ir.Value) -> ir.Value:
        """The values at `sources`, and zero for a column that has none."""
        b = self._b
        present = b.icmp_signed(">=", sources, each(sources, 0))
        places, values = b.select(present, sources, each(sources, 0)), like(sources, F32)(None)
        for lane in map(I32, range(GROUP)):
            place = b.zext(b.extract_element(places, lane), I64)
            values = b.insert_element(values, b.read(b.at(row, (place, 4)), F32), lane)
        return b.select(present, values, each(values, 0.0))

    def _round(self, values: ir.Value, record: ir.Value) -> None:
        b, group = self._b, self._layout.group
        # As integers, the magnitudes keep their order and NaN is the largest. It then spoils the scale, as it should.
        bits = b.reinterpret(values, I32)
        peak = b.bitcast(b.intrinsic(f"vector.reduce.umax.v{GROUP}i32", I32, b.and_(bits, each(bits, 2**31 - 1))), F32)
        usable = b.and_(b.fcmp_ordered(">=", peak, F32(_LEAST_PEAK)), b.fcmp_ordered("<", peak, F32(float("inf"))))
        scale = b.fdiv(peak, F32(LARGEST_INPUT))
        scaled = b.fmul(values, b.splat(b.fdiv(F32(LARGEST_INPUT), peak), GROUP))
        whole = b.intrinsic(f"roundeven.v{GROUP}f32", values.type, b.select(usable, scaled, each(scaled, 0.0)))
        codes = b.fptosi(whole, bits.type)
        b.write(record, b.trunc(codes, like(codes, I8)))
        b.write(b.at(record, _SCALE), scale)
        for index in range(self._groups):
            members = b.pick(codes, range(index * group, (index + 1) * group))
            total = b.intrinsic(f"vector.reduce.add.v{group}i32", I32, members)
            b.write(b.at(record, _STARTS + 4 * index), b.mul(total, I32(-self._dots.bias)))
            b.write(b.at(record, _SUMS + 4 * index), b.fmul(b.sitofp(total, F32), scale))

    def _add_integers(self, step: Step, records: ir.Value, rows: ir.Value, totals: ir.Value) -> None:
        b, dots, lanes = self._b, self._dots, self._lanes
        weights = [dots.weights(b, step.codes(quad)) for quad in range(QUADS)]
        factors = [(step.scales(group), step.offsets(group)) for group in range(self._groups)]
        with b.repeat(rows) as row:

            def field(place: int, kind: ir.Type) -> ir.Value:
                return b.splat(b.read(b.at(records, (row, LINE), place), kind), lanes)

            total = b.read(b.at(totals, (row, LINE)), F32, lanes)
            for group, (scales, offsets) in enumerate(factors):
                quads = range(group * QUADS // self._groups, (group + 1) * QUADS // self._groups)
                inputs = [b.reinterpret(field(4 * quad, I32), I8) for quad in quads]
                start = field(_STARTS + 4 * group, I32) if dots.bias else like(total, I32)(None)
                exact = dots.add_products(b, start, weights[quads.start : quads.stop], inputs)
                total = b.multiply_add(b.sitofp(exact, total.type), b.fmul(scales, field(_SCALE, F32)), total)
                if offsets:
                    total = b.multiply_add(b.fneg(offsets), field(_SUMS + 4 * group, F32), total)
            b.write(b.at(totals, (row, LINE)), total)

    def _add_floats(self, step: Step, records: ir.Value, rows: ir.Value, totals: ir.Value) -> None:
        b, layout = self._b, self._layout
        for first in range(0, GROUP, _FLOATS_AT_ONCE):
            columns, scales = range(first, first + _FLOATS_AT_ONCE), step.scales(first // layout.group)
            weights = [b.fmul(step.float_levels(column), scales) for column in columns]
            with b.repeat(rows) as row:
                total = b.read(b.at(totals, (row, LINE)), F32, self._lanes)
                for column, weight in zip(columns, weights, strict=True):
                    value = b.read(b.at(records, (row, record_bytes(layout)), 4 * column), F32)
                    total = b.multiply_add(b.splat(value, self._lanes), weight, total)
                b.write(b.at(totals, (row, LINE)), total)

    def _levels_of_lane(self, step: Step, quad: int, lane: ir.Value) -> ir.Value:
        """float32 [4]."""
        b, dots = self._b, self._dots
        levels = ir.VectorType(F32, 4)(None)
        if self._layout.codebook.is_e4m3:
            for index in range(4):
                level = b.extract_element(step.float_levels(4 * quad + index), lane)
                levels = b.insert_element(levels, level, I32(index))
            return levels
        word = b.extract_element(b.reinterpret(dots.weights(b, step.codes(quad)), I32), lane)
        biased = (b.sitofp if dots.signed else b.uitofp)(b.bitcast(word, like(levels, I8)), levels.type)
        return b.fsub(biased, each(biased, float(dots.bias)))
