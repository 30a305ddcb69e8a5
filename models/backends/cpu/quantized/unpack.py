"""LLVM code that reads one step of a panel into registers, for a few of its outputs."""

import torch
from llvmlite import ir

from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.quantized.layout import QUADS, FactorLayout, Layout
from foredraft.models.backends.cpu.tile import LINE
from foredraft.models.backends.cpu.vectors import F16, F32, I8, I16, I32, I64, VectorBuilder, each, like
from foredraft.models.weights.quantized import GROUP

E4M3_AS_FLOAT16 = 2.0**-8  # What an e4m3 is multiplied by when its bits move to the places of a float16's.


class Step:
    """Step number `step` of the block at `block`, for the `lanes` outputs from `first` on."""

    def __init__(
        self, b: VectorBuilder, layout: Layout, block: ir.Value, step: ir.Value, first: ir.Value, lanes: int
    ) -> None:
        self._b, self._layout, self._block, self._step, self._first, self._lanes = b, layout, block, step, first, lanes
        self._codes = b.at(block, layout.codes_start, (step, layout.step_bytes))

    def codes(self, quad: int) -> ir.Value:
        """uint8 [lanes × 4]."""
        b, bits = self._b, self._layout.codebook.bits
        if bits == 8:
            return b.reinterpret(self._line(quad), I8)
        words = self._move_bits(self._line(quad // 2), 4 * (quad % 2), to=0, count=4)
        if extra := bits - 4:
            line, place = divmod(quad, QUADS // extra)
            words = b.or_(words, self._move_bits(self._line(4 + line), place * extra, to=4, count=extra))
        return b.reinterpret(words, I8)

    def halves(self, column: int) -> ir.Value:
        """float16 [lanes]: one input's levels times E4M3_AS_FLOAT16, where the codes are e4m3."""
        return self._as_float16(
            self._b.read(self._b.at(self._codes, column * LANES, (self._first, 1)), I8, self._lanes)
        )

    def scales(self, group: int) -> ir.Value:
        """float32 [lanes], for a group of the step."""
        return self._product(self._layout.scales, self._layout.factor_starts, group, self._layout.codebook.unit)

    def offsets(self, group: int) -> ir.Value | None:
        layout = self._layout
        starts = layout.factor_starts[len(layout.scales) :]
        return self._product(layout.offsets, starts, group, 1.0) if layout.offsets else None

    def _line(self, line: int) -> ir.Value:
        return self._b.read(self._b.at(self._codes, line * LINE, (self._first, 4)), I32, self._lanes)

    def _move_bits(self, words: ir.Value, start: int, to: int, count: int) -> ir.Value:
        """In every byte, only the `count` bits from `start` on, moved to bit `to`."""
        b = self._b
        moved = b.lshr(words, each(words, start - to)) if start >= to else b.shl(words, each(words, to - start))
        return b.and_(moved, each(words, 0x01010101 * ((1 << count) - 1) << to))

    def _product(self, factors: tuple[FactorLayout, ...], starts: list[int], group: int, unit: float) -> ir.Value:
        b = self._b
        product = ir.VectorType(F32, self._lanes)([unit] * self._lanes)
        column = b.add(b.mul(self._step, I64(GROUP)), I64(group * self._layout.group))
        for factor, start in zip(factors, starts, strict=False):
            place = b.at(self._block, start, (b.udiv(column, I64(factor.span)), LANES * factor.dtype.itemsize))
            product = (b.fdiv if factor.divides else b.fmul)(product, self._floats(place, factor.dtype))
        return product

    def _as_float16(self, e4m3: ir.Value) -> ir.Value:
        b = self._b
        wide = b.sext(e4m3, like(e4m3, I16))
        return b.reinterpret(b.and_(b.shl(wide, each(wide, 7)), each(wide, 0xBF80)), F16)

    def _floats(self, outputs: ir.Value, dtype: torch.dtype) -> ir.Value:
        """Our lanes of the 16 numbers at `outputs`, exactly, in float32."""
        b = self._b
        raw = b.read(b.at(outputs, (self._first, dtype.itemsize)), ir.IntType(8 * dtype.itemsize), self._lanes)
        floats, words = like(raw, F32), like(raw, I32)
        match dtype:
            case torch.float16:
                return b.fpext(b.reinterpret(raw, F16), floats)
            case torch.bfloat16:
                return b.bitcast(b.shl(b.zext(raw, words), words([16] * self._lanes)), floats)
            case torch.int8:
                return b.sitofp(raw, floats)
            case torch.float8_e4m3fn:
                return b.fdiv(b.fpext(self._as_float16(raw), floats), floats([E4M3_AS_FLOAT16] * self._lanes))
            case torch.float8_e8m0fnu:  # An exponent alone. The least of them is a subnormal float32.
                bits = b.shl(b.zext(raw, words), words([23] * self._lanes))
                return b.bitcast(b.intrinsic(f"umax.v{self._lanes}i32", words, bits, each(bits, 1 << 22)), floats)
        return b.bitcast(raw, floats)
