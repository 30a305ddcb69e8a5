"""The innermost loop of every matrix product, written as LLVM vector code.

A *panel* holds the weights of 16 outputs, one input after the other, so that it is read front to back. A *tile*
multiplies a few rows by a few panels with all of its sums in registers. Each sum takes its inputs in order, one
fused multiply-add at a time, whatever the shape of the tile. That is why a row's bits never depend on the batch,
and why a pass over a few rows costs little more than a pass over one: the weights are read once.

| format   | a panel                                               | a row                              |
|----------|-------------------------------------------------------|------------------------------------|
| FLOAT32  | [inputs][16]                                          | float32 [inputs]                   |
| FLOAT16  | [inputs][16]                                          | float32 [inputs]                   |
| BFLOAT16 | [inputs / 2][16][2], widened by a shift or a mask     | float32 [inputs]                   |
| INT8     | 16 float32 scales, then [inputs / 2][16][2]           | a float32 scale, then int16 inputs |
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from foredraft.models.cpu.machine import INSTRUCTION_SET, LANES, TILE_WIDTHS


class Format(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3


class Operands(NamedTuple):
    """Addresses and strides, all in bytes."""

    rows: Any
    row_stride: Any
    panels: Any
    panel_stride: Any
    inputs: Any  # A count: even for BFLOAT16 and FLOAT16, a multiple of 4 for INT8.
    out: Any
    out_row_stride: Any
    out_panel_stride: Any
    ahead: Any  # How far beyond the weights being read to prefetch.
    add: Any  # Nonzero: add to `out`. Zero: overwrite it.


WIDTHS = TILE_WIDTHS[INSTRUCTION_SET or "avx2"]
MAX_ROWS = len(WIDTHS)
LINE = 64  # Each turn of the loop consumes one cache line of each panel.
_INPUTS_PER_LINE = {Format.FLOAT32: 1, Format.FLOAT16: 2, Format.BFLOAT16: 2, Format.INT8: 4}

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _Emitter:
    def __init__(self, builder: ir.IRBuilder, operands: Operands, format: Format) -> None:
        self.builder, self.operands, self.format = builder, operands, format
        self.quantized = format == Format.INT8

    def tile(self, height: int, width: int) -> None:
        b, o = self.builder, self.operands
        rows = [self.step(o.rows, o.row_stride, i) for i in range(height)]
        panels = [self.step(o.panels, o.panel_stride, j) for j in range(width)]
        zero = ir.Constant(INTS if self.quantized else FLOATS, None)
        sums = [[cgutils.alloca_once_value(b, zero) for _ in panels] for _ in rows]
        per_line = _INPUTS_PER_LINE[self.format]
        row_bytes = per_line * (2 if self.quantized else 4)
        row_header, panel_header = (4, LINE) if self.quantized else (0, 0)

        with cgutils.for_range(b, b.udiv(o.inputs, I64(per_line))) as loop:
            lines = [self.step(self.step(panel, loop.index, LINE), I64(panel_header), 1) for panel in panels]
            inputs = [self.step(self.step(row, loop.index, row_bytes), I64(row_header), 1) for row in rows]
            for line in lines:
                self.prefetch(self.step(line, o.ahead, 1))
            for part in range(row_bytes // 4):
                weights = [self.widen(line, part) for line in lines]
                for row_sums, source in zip(sums, inputs, strict=True):
                    value = self.splat(self.load(source, I32 if self.quantized else F32, 4 * part))
                    for total, weight in zip(row_sums, weights, strict=True):
                        b.store(self.multiply_add(value, weight, b.load(total)), total)

        for i, row in enumerate(rows):
            for j, panel in enumerate(panels):
                total = b.load(sums[i][j])
                if self.quantized:
                    scale = b.fmul(self.load(panel, FLOATS), self.splat(self.load(row, F32)))
                    total = b.fmul(b.sitofp(total, FLOATS), scale)
                self.write(total, self.step(self.step(o.out, o.out_row_stride, i), o.out_panel_stride, j))

    def widen(self, line: ir.Value, part: int) -> ir.Value:
        b = self.builder
        if self.format == Format.FLOAT32:
            return self.load(line, FLOATS)
        if self.format == Format.FLOAT16:
            return b.fpext(self.load(line, ir.VectorType(ir.HalfType(), LANES), 32 * part), FLOATS)
        if self.format == Format.INT8:
            return b.sext(self.load(line, ir.VectorType(I8, 2 * LANES), 32 * part), ir.VectorType(I32, 2 * LANES))
        pairs = self.load(line, INTS)
        return b.bitcast(b.and_(pairs, INTS([-65536] * LANES)) if part else b.shl(pairs, INTS([16] * LANES)), FLOATS)

    def multiply_add(self, value: ir.Value, weight: ir.Value, total: ir.Value) -> ir.Value:
        b = self.builder
        if not self.quantized:
            return self.call("llvm.fma.v16f32", FLOATS, [value, weight, total])
        # Two inputs at a time, in the form that LLVM turns into pmaddwd.
        products = b.mul(b.sext(b.bitcast(value, ir.VectorType(I16, 2 * LANES)), weight.type), weight)
        even, odd = (b.shuffle_vector(products, products, INTS(list(range(k, 2 * LANES, 2)))) for k in (0, 1))
        return b.add(total, b.add(even, odd))

    def write(self, total: ir.Value, address: ir.Value) -> None:
        b = self.builder
        pointer = b.bitcast(address, FLOATS.as_pointer())
        adding = b.icmp_unsigned("!=", self.operands.add, I64(0))
        b.store(b.select(adding, b.fadd(b.load(pointer, align=4), total), total), pointer, align=4)

    def step(self, address: ir.Value, stride: ir.Value, times: int) -> ir.Value:
        b = self.builder
        base = b.inttoptr(address, I8.as_pointer()) if address.type == I64 else address
        return b.gep(base, [b.mul(stride, I64(times))])

    def load(self, address: ir.Value, kind: ir.Type, offset: int = 0) -> ir.Value:
        return self.builder.load(self.builder.bitcast(self.step(address, I64(offset), 1), kind.as_pointer()), align=4)

    def splat(self, scalar: ir.Value) -> ir.Value:
        vector = self.builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, I32(0))
        return self.builder.shuffle_vector(vector, vector, ir.Constant(INTS, None))

    def prefetch(self, address: ir.Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(3), I32(1)])

    def call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)


def emit_tiles(builder: ir.IRBuilder, widths: Sequence[int], shape: Sequence[ir.Value], operands: Operands) -> None:
    """Emit a tile for every (format, height, width) that may be asked for, and a jump to the one that `shape` names."""
    key = builder.add(builder.mul(builder.add(builder.mul(shape[0], I64(16)), shape[1]), I64(16)), shape[2])
    end = builder.append_basic_block("end")
    switch = builder.switch(key, end)
    for format in Format:
        for height, widest in enumerate(widths, 1):
            for width in sorted({1, widest}):
                block = builder.append_basic_block(f"{format.name}.{height}x{width}")
                switch.add_case(I64((format * 16 + height) * 16 + width), block)
                builder.position_at_end(block)
                _Emitter(builder, operands, format).tile(height, width)
                builder.branch(end)
    builder.position_at_end(end)


@intrinsic
def run_tile(_typing: Any, format: Any, height: Any, width: Any, operands: Any) -> Any:
    """`width` is 1 or `WIDTHS[height - 1]`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        fields = zip(cgutils.unpack_tuple(builder, arguments[3]), operands, strict=True)
        values = Operands(*(context.cast(builder, value, kind, types.int64) for value, kind in fields))
        emit_tiles(builder, WIDTHS, arguments[:3], values)

    return types.void(types.int64, types.int64, types.int64, operands), generate
