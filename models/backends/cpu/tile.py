"""The innermost loop of every matrix product, written as LLVM vector code.

A *panel* holds the weights of 16 outputs, one input after the other, so that it is read front to back. A *tile*
multiplies a few rows by a few panels with all of its sums in registers. Each sum takes its inputs in order, one
input or one pair at a time, whatever the shape of the tile. That is why a row's bits never depend on the batch,
and why a pass over a few rows costs little more than a pass over one: the weights are read once.

| format   | a panel                                           | a row    |
|----------|---------------------------------------------------|----------|
| FLOAT32  | [inputs][16]                                      | float32  |
| FLOAT16  | [inputs][16]                                      | float32  |
| BFLOAT16 | [inputs / 2][16][2], widened by a shift or a mask | float32  |
| DOTS     | as BFLOAT16, multiplied two inputs at a time      | bfloat16 |
| INT8     | [inputs / 2][16][2], with its scales elsewhere    | int16    |
| KV       | as FLOAT32, but in one piece                      | float32  |
| KV16     | as FLOAT16, but in one piece                      | float32  |

DOTS is defined by `vdpbf16ps`: two fused multiply-adds, the odd input first, with subnormal numbers taken and given as
zero. A CPU without that instruction does just that.

A core reads memory about a third faster from four places at once than from one. So the cache lines of a panel of
weights are dealt in turn to four *strands*, which lie far apart.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from foredraft.models.backends.cpu.machine import HAS_BFLOAT16_DOTS, INSTRUCTION_SET, LANES, REGISTERS, Registers
from foredraft.models.backends.cpu.vectors import F16, F32, I8, I16, I32, I64


class Format(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    KV = 4
    DOTS = 5
    KV16 = 6


class Operands(NamedTuple):
    """Addresses and strides, all in bytes."""

    rows: Any
    row_stride: Any
    panels: Any
    panel_stride: Any
    strand_stride: Any
    inputs: Any  # A count: a multiple of 16, except for the KV formats.
    out: Any
    out_row_stride: Any
    out_panel_stride: Any
    ahead: Any  # How far beyond the weights being read to prefetch.
    add: Any  # Nonzero: add to `out`. Zero: overwrite it.


_REGISTERS = REGISTERS[INSTRUCTION_SET or "avx2"]._replace(dots=HAS_BFLOAT16_DOTS)
WIDTHS = _REGISTERS.tile_widths
MAX_ROWS = len(WIDTHS)
LINE = 64
STRANDS = 4
_X86_FLUSH_BITS, _ARM_FLUSH_BIT = 1 << 15 | 1 << 6, 1 << 24  # FTZ and DAZ in MXCSR, and FZ in FPCR.
_INPUTS_PER_LINE = dict.fromkeys(Format, 2) | {Format.FLOAT32: 1, Format.INT8: 4, Format.KV: 1, Format.KV16: 1}

# DOTS is inline assembly, which even a process that found the tiles in the cache assembles into each new kernel.
binding.initialize_native_asmparser()


class _Emitter:
    def __init__(self, builder: ir.IRBuilder, registers: Registers, operands: Operands, format: Format) -> None:
        self.builder, self.registers, self.operands, self.format = builder, registers, operands, format
        self.quantized = format == Format.INT8
        self.paired = format in (Format.INT8, Format.DOTS)  # A row holds two inputs in every four bytes.
        self.splits_pairs = format == Format.DOTS and not registers.dots
        self.is_cache = format in (Format.KV, Format.KV16)
        self.floats, self.ints = ir.VectorType(F32, registers.lanes), ir.VectorType(I32, registers.lanes)

    def tile(self, height: int, width: int) -> None:
        b, o = self.builder, self.operands
        rows = [self.step(o.rows, o.row_stride, i) for i in range(height)]
        panels = [self.step(o.panels, o.panel_stride, j) for j in range(width)]
        columns = list(product(range(width), range(0, LANES, self.registers.lanes)))  # A register's panel and lane.
        zero = ir.Constant(self.ints if self.quantized else self.floats, None)
        sums = [[cgutils.alloca_once_value(b, zero) for _ in columns] for _ in rows]
        strands, per_line = 1 if self.is_cache else STRANDS, _INPUTS_PER_LINE[self.format]
        line_bytes = LINE // 2 if self.format == Format.KV16 else LINE  # A page may end after any position.
        row_bytes = per_line * (2 if self.paired else 4)  # How much of a row goes with one line of a panel.

        mode = self.flushing_subnormals() if self.splits_pairs else nullcontext()
        with mode, cgutils.for_range(b, b.udiv(o.inputs, I64(per_line * strands))) as loop:
            inputs = [self.step(row, loop.index, row_bytes * strands) for row in rows]
            for strand in range(strands):
                lines = [
                    self.step(self.step(panel, loop.index, line_bytes), o.strand_stride, strand) for panel in panels
                ]
                for line in lines:
                    self.prefetch(self.step(line, o.ahead, 1))
                for part in (1, 0) if self.splits_pairs else range(row_bytes // 4):
                    weights = [self.widen(lines[panel], part, lane) for panel, lane in columns]
                    for row_sums, source in zip(sums, inputs, strict=True):
                        if self.splits_pairs:
                            value = self.half_of(self.splat(source, strand * row_bytes), part)
                        else:
                            value = self.splat(source, strand * row_bytes + 4 * part)
                        for total, weight in zip(row_sums, weights, strict=True):
                            b.store(self.pin(self.multiply_add(value, weight, b.load(total))), total)

        for i, row_sums in enumerate(sums):
            for (panel, lane), total in zip(columns, row_sums, strict=True):
                out = self.step(self.step(o.out, o.out_row_stride, i), o.out_panel_stride, panel)
                result = b.sitofp(b.load(total), self.floats) if self.quantized else b.load(total)
                self.write(result, self.step(out, I64(4), lane))

    def widen(self, line: ir.Value, part: int, lane: int) -> ir.Value:
        b, lanes = self.builder, self.registers.lanes
        if self.format in (Format.FLOAT16, Format.KV16):
            return b.fpext(self.load(line, ir.VectorType(F16, lanes), 32 * part + 2 * lane), self.floats)
        if self.format == Format.INT8:
            wide = ir.VectorType(I32, 2 * lanes)
            return b.sext(self.load(line, ir.VectorType(I8, 2 * lanes), 32 * part + 2 * lane), wide)
        if self.format == Format.BFLOAT16 or self.splits_pairs:
            return self.half_of(self.load(line, self.ints, 4 * lane), part)
        return self.load(line, self.ints if self.format == Format.DOTS else self.floats, 4 * lane)

    def half_of(self, pairs: ir.Value, part: int) -> ir.Value:
        """The even (0) or the odd (1) bfloat16 of each pair, as float32."""
        b, lanes = self.builder, self.registers.lanes
        bits = b.and_(pairs, self.ints([-65536] * lanes)) if part else b.shl(pairs, self.ints([16] * lanes))
        return b.bitcast(bits, self.floats)

    @contextmanager
    def flushing_subnormals(self) -> Iterator[None]:
        """Has the CPU take and give subnormal numbers as zero. LLVM keeps only pinned work within the block."""
        b, void = self.builder, ir.VoidType()
        if self.registers.is_arm:
            previous = self.call("llvm.aarch64.get.fpcr", I64, [])
            self.call("llvm.aarch64.set.fpcr", void, [b.or_(previous, I64(_ARM_FLUSH_BIT))])
            yield
            self.call("llvm.aarch64.set.fpcr", void, [previous])
        else:
            previous = cgutils.alloca_once(b, I32)
            self.call("llvm.x86.sse.stmxcsr", void, [previous])
            flushing = cgutils.alloca_once_value(b, b.or_(b.load(previous), I32(_X86_FLUSH_BITS)))
            self.call("llvm.x86.sse.ldmxcsr", void, [flushing])
            yield
            self.call("llvm.x86.sse.ldmxcsr", void, [previous])

    def multiply_add(self, value: ir.Value, weight: ir.Value, total: ir.Value) -> ir.Value:
        b, lanes = self.builder, self.registers.lanes
        if self.format == Format.DOTS and self.registers.dots:  # llvmlite has no bfloat16 type for LLVM's intrinsic.
            kind = ir.FunctionType(self.floats, [self.ints, self.ints, self.floats])
            return b.asm(kind, "vdpbf16ps $2, $1, $0", "=v,v,v,0", [value, weight, total], side_effect=False)
        if not self.quantized:
            return self.call(f"llvm.fma.v{lanes}f32", self.floats, [value, weight, total])
        # Two inputs at a time, in the form that LLVM turns into pmaddwd.
        products = b.mul(b.sext(b.bitcast(value, ir.VectorType(I16, 2 * lanes)), weight.type), weight)
        even, odd = (b.shuffle_vector(products, products, self.ints(list(range(k, 2 * lanes, 2)))) for k in (0, 1))
        return b.add(total, b.add(even, odd))

    def pin(self, value: ir.Value) -> ir.Value:
        """No instruction, but LLVM cannot move work across it. Left free, it loads far ahead and spills registers."""
        kind = ir.FunctionType(value.type, [value.type])
        return self.builder.asm(kind, "", f"={self.registers.constraint},0,~{{memory}}", [value], side_effect=True)

    def write(self, total: ir.Value, address: ir.Value) -> None:
        b = self.builder
        pointer = b.bitcast(address, self.floats.as_pointer())
        adding = b.icmp_unsigned("!=", self.operands.add, I64(0))
        b.store(b.select(adding, b.fadd(b.load(pointer, align=4), total), total), pointer, align=4)

    def step(self, address: ir.Value, stride: ir.Value, times: int) -> ir.Value:
        b = self.builder
        base = b.inttoptr(address, I8.as_pointer()) if address.type == I64 else address
        return b.gep(base, [b.mul(stride, I64(times))])

    def load(self, address: ir.Value, kind: ir.Type, offset: int = 0) -> ir.Value:
        return self.builder.load(self.builder.bitcast(self.step(address, I64(offset), 1), kind.as_pointer()), align=4)

    def splat(self, address: ir.Value, offset: int) -> ir.Value:
        b, kind = self.builder, self.ints if self.paired else self.floats
        vector = b.insert_element(ir.Constant(kind, None), self.load(address, kind.element, offset), I32(0))
        return b.shuffle_vector(vector, vector, ir.Constant(self.ints, None))

    def prefetch(self, address: ir.Value) -> None:
        """Weights go only as far as the second-level cache, which can await many more lines at once than the first."""
        emit_prefetch(self.builder, address, level=1 if self.is_cache else 2)

    def call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value, level: int) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, I32(0), I32(4 - level), I32(1)])  # To read, its locality, and that it is data.


def emit_tiles(builder: ir.IRBuilder, registers: Registers, shape: Sequence[ir.Value], operands: Operands) -> None:
    """Emit a tile for every (format, height, width) that may be asked for, and a jump to the one that `shape` names."""
    key = builder.add(builder.mul(builder.add(builder.mul(shape[0], I64(16)), shape[1]), I64(16)), shape[2])
    end = builder.append_basic_block("end")
    switch = builder.switch(key, end)
    for format in Format:
        for height, widest in enumerate(registers.tile_widths, 1):
            for width in sorted({1, widest}):
                block = builder.append_basic_block(f"{format.name}.{height}x{width}")
                switch.add_case(I64((format * 16 + height) * 16 + width), block)
                builder.position_at_end(block)
                _Emitter(builder, registers, operands, format).tile(height, width)
                builder.branch(end)
    builder.position_at_end(end)


@intrinsic
def run_tile(_typing: Any, format: Any, height: Any, width: Any, operands: Any) -> Any:
    """Computes one tile. `width` is 1 or `WIDTHS[height - 1]`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        fields = zip(cgutils.unpack_tuple(builder, arguments[3]), operands, strict=True)
        values = Operands(*(context.cast(builder, value, kind, types.int64) for value, kind in fields))
        emit_tiles(builder, _REGISTERS, arguments[:3], values)

    return types.void(types.int64, types.int64, types.int64, operands), generate


@intrinsic
def prefetch(_typing: Any, address: Any) -> Any:
    """Start to bring a cache line into the second-level cache."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, builder.inttoptr(arguments[0], I8.as_pointer()), level=2)

    return types.void(types.int64), generate
