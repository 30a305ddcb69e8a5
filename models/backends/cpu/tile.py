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
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from foredraft.models.backends.cpu.machine import HAS_BFLOAT16_DOTS, INSTRUCTION_SET, LANES, REGISTERS, Registers
from foredraft.models.backends.cpu.vectors import F16, F32, I8, I16, I32, I64, VectorBuilder, each
from foredraft.models.jit import entry_point, kernel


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

binding.initialize_native_asmparser()  # DOTS is inline assembly.


class _Emitter:
    def __init__(self, builder: VectorBuilder, registers: Registers, operands: Operands, format: Format) -> None:
        self.builder, self.registers, self.operands, self.format = builder, registers, operands, format
        self.quantized = format == Format.INT8
        self.paired = format in (Format.INT8, Format.DOTS)  # A row holds two inputs in every four bytes.
        self.splits_pairs = format == Format.DOTS and not registers.dots
        self.is_cache = format in (Format.KV, Format.KV16)
        self.floats, self.ints = ir.VectorType(F32, registers.lanes), ir.VectorType(I32, registers.lanes)

    def tile(self, height: int, width: int) -> None:
        b, o = self.builder, self.operands
        rows = [b.at(o.rows, (o.row_stride, i)) for i in range(height)]
        panels = [b.at(o.panels, (o.panel_stride, j)) for j in range(width)]
        columns = list(product(range(width), range(0, LANES, self.registers.lanes)))  # A register's panel and lane.
        zero = ir.Constant(self.ints if self.quantized else self.floats, None)
        sums = [[cgutils.alloca_once_value(b, zero) for _ in columns] for _ in rows]
        strands, per_line = 1 if self.is_cache else STRANDS, _INPUTS_PER_LINE[self.format]
        line_bytes = LINE // 2 if self.format == Format.KV16 else LINE  # A page may end after any position.
        row_bytes = per_line * (2 if self.paired else 4)  # How much of a row goes with one line of a panel.
        # Weights go only as far as the second-level cache, which can await many more lines at once than the first.
        cache_level = 1 if self.is_cache else 2

        mode = self.flushing_subnormals() if self.splits_pairs else nullcontext()
        with mode, cgutils.for_range(b, b.udiv(o.inputs, I64(per_line * strands))) as loop:
            inputs = [b.at(row, (loop.index, row_bytes * strands)) for row in rows]
            for strand in range(strands):
                lines = [b.at(panel, (loop.index, line_bytes), (o.strand_stride, strand)) for panel in panels]
                for line in lines:
                    b.prefetch(b.at(line, (o.ahead, 1)), cache_level)
                for part in (1, 0) if self.splits_pairs else range(row_bytes // 4):
                    weights = [self.widen(lines[panel], part, lane) for panel, lane in columns]
                    for row_sums, source in zip(sums, inputs, strict=True):
                        if self.splits_pairs:
                            value = self.half_of(self.splat(source, strand * row_bytes), part)
                        else:
                            value = self.splat(source, strand * row_bytes + 4 * part)
                        for total, weight in zip(row_sums, weights, strict=True):
                            updated = self.multiply_add(value, weight, b.load(total))
                            b.store(b.pin(updated, self.registers.constraint), total)

        for i, row_sums in enumerate(sums):
            for (panel, lane), total in zip(columns, row_sums, strict=True):
                out = b.at(o.out, (o.out_row_stride, i), (o.out_panel_stride, panel))
                result = b.sitofp(b.load(total), self.floats) if self.quantized else b.load(total)
                self.write(result, b.at(out, 4 * lane))

    def widen(self, line: ir.Value, part: int, lane: int) -> ir.Value:
        b, lanes = self.builder, self.registers.lanes
        if self.format in (Format.FLOAT16, Format.KV16):
            return b.fpext(b.read(b.at(line, 32 * part + 2 * lane), F16, lanes), self.floats)
        if self.format == Format.INT8:
            wide = ir.VectorType(I32, 2 * lanes)
            return b.sext(b.read(b.at(line, 32 * part + 2 * lane), I8, 2 * lanes), wide)
        if self.format == Format.BFLOAT16 or self.splits_pairs:
            return self.half_of(b.read(b.at(line, 4 * lane), self.ints), part)
        return b.read(b.at(line, 4 * lane), self.ints if self.format == Format.DOTS else self.floats)

    def half_of(self, pairs: ir.Value, part: int) -> ir.Value:
        """The even (0) or the odd (1) bfloat16 of each pair, as float32."""
        b = self.builder
        bits = b.and_(pairs, each(pairs, -65536)) if part else b.shl(pairs, each(pairs, 16))
        return b.bitcast(bits, self.floats)

    @contextmanager
    def flushing_subnormals(self) -> Iterator[None]:
        """Has the CPU take and give subnormal numbers as zero. LLVM keeps only pinned work within the block."""
        b, void = self.builder, ir.VoidType()
        if self.registers.is_arm:
            previous = b.intrinsic("aarch64.get.fpcr", I64)
            b.intrinsic("aarch64.set.fpcr", void, b.or_(previous, I64(_ARM_FLUSH_BIT)))
            yield
            b.intrinsic("aarch64.set.fpcr", void, previous)
        else:
            previous = cgutils.alloca_once(b, I32)
            b.intrinsic("x86.sse.stmxcsr", void, previous)
            flushing = cgutils.alloca_once_value(b, b.or_(b.load(previous), I32(_X86_FLUSH_BITS)))
            b.intrinsic("x86.sse.ldmxcsr", void, flushing)
            yield
            b.intrinsic("x86.sse.ldmxcsr", void, previous)

    def multiply_add(self, value: ir.Value, weight: ir.Value, total: ir.Value) -> ir.Value:
        b, lanes = self.builder, self.registers.lanes
        if self.format == Format.DOTS and self.registers.dots:  # llvmlite has no bfloat16 type for LLVM's intrinsic.
            kind = ir.FunctionType(self.floats, [self.ints, self.ints, self.floats])
            return b.asm(kind, "vdpbf16ps $2, $1, $0", "=v,v,v,0", [value, weight, total], side_effect=False)
        if not self.quantized:
            return b.multiply_add(value, weight, total)
        # Two inputs at a time, in the form that LLVM turns into pmaddwd.
        products = b.mul(b.sext(b.bitcast(value, ir.VectorType(I16, 2 * lanes)), weight.type), weight)
        even, odd = (b.pick(products, range(k, 2 * lanes, 2)) for k in (0, 1))
        return b.add(total, b.add(even, odd))

    def write(self, total: ir.Value, address: ir.Value) -> None:
        b = self.builder
        adding = b.icmp_unsigned("!=", self.operands.add, I64(0))
        b.write(address, b.select(adding, b.fadd(b.read(address, self.floats), total), total))

    def splat(self, row: ir.Value, offset: int) -> ir.Value:
        """Four bytes of a row, in every lane."""
        b = self.builder
        return b.splat(b.read(b.at(row, offset), I32 if self.paired else F32), self.registers.lanes)


def emit_tiles(builder: VectorBuilder, registers: Registers, shape: Sequence[ir.Value], operands: Operands) -> None:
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
def _tile_code(_typing: Any, shape: Any, operands: Any) -> Any:
    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        shape, operands = (cgutils.unpack_tuple(builder, argument) for argument in arguments)
        vectors = VectorBuilder(builder.block)
        emit_tiles(vectors, _REGISTERS, shape, Operands(*operands))
        builder.position_at_end(vectors.block)

    return types.void(shape, operands), generate


@kernel
def _run_tile(
    format: int,
    height: int,
    width: int,
    rows: int,
    row_stride: int,
    panels: int,
    panel_stride: int,
    strand_stride: int,
    inputs: int,
    out: int,
    out_row_stride: int,
    out_panel_stride: int,
    ahead: int,
    add: int,
) -> None:
    """Computes one tile. `width` is 1 or `WIDTHS[height - 1]`, and the arguments after it are the `Operands`."""
    sources = (rows, row_stride, panels, panel_stride, strand_stride, inputs)
    _tile_code((format, height, width), (*sources, out, out_row_stride, out_panel_stride, ahead, add))


@cache
def tile_function() -> int:
    """The address of `_run_tile`, which takes too long to compile for each kernel to have a copy."""
    return entry_point(_run_tile)


@intrinsic
def prefetch(_typing: Any, address: Any) -> Any:
    """Start to bring a cache line into the second-level cache."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors = VectorBuilder(builder.block)
        vectors.prefetch(vectors.at(arguments[0]), level=2)
        builder.position_at_end(vectors.block)

    return types.void(types.int64), generate
