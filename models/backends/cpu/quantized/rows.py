"""LLVM code that rounds a row of activations for a quantised product.

A row's 32 inputs of one step become a *record* of one cache line: their int8 codes, and then the fields below. Where
the weights' codes are floats, the inputs are not rounded, and a record is their 32 float32.
"""

from llvmlite import ir

from foredraft.models.backends.cpu.quantized.dots import LARGEST_INPUT, Dots
from foredraft.models.backends.cpu.quantized.layout import Layout
from foredraft.models.backends.cpu.quantized.unpack import E4M3_AS_FLOAT16
from foredraft.models.backends.cpu.tile import LINE
from foredraft.models.backends.cpu.vectors import F32, I8, I32, I64, VectorBuilder, each, like
from foredraft.models.weights.quantized import GROUP

UNIT = 32  # float32: what one unit of the codes is worth.
SUMS = 36  # float32 [groups]: the sum of a group's codes, times the unit.
CORRECTIONS = 44  # int32 [groups, 2]: see `Dots`.
_LEAST_PEAK = 2.0**-100  # Below it, a step's inputs count as zeros.


def record_bytes(layout: Layout) -> int:
    return 4 * GROUP if layout.codebook.is_e4m3 else LINE


def round_row(
    b: VectorBuilder,
    layout: Layout,
    dots: Dots,
    row: ir.Value,
    sources: ir.Value,
    steps: ir.Value,
    records: ir.Value,
    stride: ir.Value,
) -> None:
    """Writes a record for each step of the float32 `row`, `stride` bytes apart."""
    with b.repeat(steps) as step:
        if layout.gathers:
            values = _gather(b, row, b.read(b.at(sources, (step, 4 * GROUP)), I32, GROUP))
        else:
            values = b.read(b.at(row, (step, 4 * GROUP)), F32, GROUP)
        record = b.at(records, (step, stride))
        if layout.codebook.is_e4m3:  # The tile reads the levels as float16, and this makes up for it.
            b.write(record, b.fdiv(values, each(values, E4M3_AS_FLOAT16)))
        else:
            _write_record(b, layout.group, dots, values, record)


def _gather(b: VectorBuilder, row: ir.Value, sources: ir.Value) -> ir.Value:
    """The values at `sources`, and zero for a column that has none."""
    present = b.icmp_signed(">=", sources, each(sources, 0))
    places, values = b.select(present, sources, each(sources, 0)), like(sources, F32)(None)
    for lane in map(I32, range(GROUP)):
        place = b.zext(b.extract_element(places, lane), I64)
        values = b.insert_element(values, b.read(b.at(row, (place, 4)), F32), lane)
    return b.select(present, values, each(values, 0.0))


def _write_record(b: VectorBuilder, group: int, dots: Dots, values: ir.Value, record: ir.Value) -> None:
    # As integers, the magnitudes keep their order and NaN is the largest. It then spoils the unit, as it should.
    bits = b.reinterpret(values, I32)
    peak = b.bitcast(b.intrinsic(f"vector.reduce.umax.v{GROUP}i32", I32, b.and_(bits, each(bits, 2**31 - 1))), F32)
    usable = b.and_(b.fcmp_ordered(">=", peak, F32(_LEAST_PEAK)), b.fcmp_ordered("<", peak, F32(float("inf"))))
    unit = b.fdiv(peak, F32(LARGEST_INPUT))
    scaled = b.fmul(values, b.splat(b.fdiv(F32(LARGEST_INPUT), peak), GROUP))
    whole = b.intrinsic(f"roundeven.v{GROUP}f32", values.type, b.select(usable, scaled, each(scaled, 0.0)))
    codes = b.fptosi(whole, bits.type)
    b.write(record, b.trunc(codes, like(codes, I8)))
    b.write(b.at(record, UNIT), unit)
    for index in range(GROUP // group):
        members = b.pick(codes, range(index * group, (index + 1) * group))
        b.write(b.at(record, SUMS + 4 * index), b.fmul(b.sitofp(b.total(members), F32), unit))
        for number, correction in enumerate(dots.corrections(members)):
            b.write(b.at(record, CORRECTIONS + 8 * index + 4 * number), correction)
