"""Exact sums of products of bytes, in the instructions of each CPU. All give the same integers.

A register holds a quad of weights for each of `lanes` outputs, and the inputs' quad is repeated to match. A weight's
byte is its level plus a *bias*, which makes it fit the instruction. The sum of the inputs times that bias is taken off
again by *corrections*, which are worked out once for each row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from llvmlite import ir

from foredraft.models.backends.cpu.quantized.layout import Layout
from foredraft.models.backends.cpu.vectors import I16, I32, VectorBuilder, each, like

LARGEST_INPUT = 127
Corrections = Callable[[int], ir.Value]  # From its number to one of a row's corrections, as int32 [lanes].


class Dots(ABC):
    """A sum over one group goes from `begin`, through `add` for each quad, to `finish`."""

    lanes: int
    height: int  # For how many rows the registers hold the sums of a whole panel.
    constraint: str  # How inline assembly asks for a register.
    signed: bool  # Whether the weights' bytes are.

    def __init__(self, builder: VectorBuilder, layout: Layout) -> None:
        self._b, self._codebook = builder, layout.codebook

    @property
    def bias(self) -> int:
        if table := self._codebook.table:
            return 0 if self.signed else -min(table)
        return self._codebook.zero - (128 if self.signed and self._codebook.bits == 8 else 0)

    def weights(self, codes: ir.Value) -> ir.Value:
        """The bytes that stand for these codes."""
        if table := self._codebook.table:
            return self._look_up(codes.type([level + self.bias for level in table] * (self.lanes // 4)), codes)
        return self._b.xor(codes, each(codes, 0x80)) if self.signed and self._codebook.bits == 8 else codes

    def corrections(self, inputs: ir.Value) -> list[ir.Value]:
        """At most two int32, for a group's inputs in int32."""
        return [self._b.mul(self._b.total(inputs), I32(-self.bias))]

    def begin(self, corrections: Corrections) -> ir.Value:
        return corrections(0) if self.bias else ir.VectorType(I32, self.lanes)(None)

    @abstractmethod
    def add(self, total: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value: ...

    def finish(self, total: ir.Value, corrections: Corrections) -> ir.Value:
        """int32 [lanes]."""
        return total

    @abstractmethod
    def _look_up(self, table: ir.Value, codes: ir.Value) -> ir.Value: ...


class Avx2(Dots):
    """vpmaddubsw adds two products of an unsigned and a signed byte, in 16 bits.

    Where the levels are small, half of a group's products fit there too, so sums stay *narrow* until the group ends.
    Biased ones may wrap around on the way. For large levels the weight's sign moves to the input, and every quad's
    products are widened.
    """

    lanes, constraint = 8, "x"

    def __init__(self, builder: VectorBuilder, layout: Layout) -> None:
        super().__init__(builder, layout)
        codebook = layout.codebook
        levels = codebook.table or (-codebook.zero, 2**codebook.bits - 1 - codebook.zero)
        fitting = (2**15 - 1) // (LARGEST_INPUT * layout.group // 2)  # The largest magnitude for a narrow sum.
        self._is_narrow = max(levels) - min(levels) <= 2 * fitting
        self.signed, self.height = not self._is_narrow, 6 if self._is_narrow else 4
        # A narrow sum is of the levels less this, and the rest is added in 32 bits.
        self._centre = 0 if max(map(abs, levels)) <= fitting else (max(levels) + min(levels)) // 2

    def corrections(self, inputs: ir.Value) -> list[ir.Value]:
        b = self._b
        if not self._is_narrow:
            return super().corrections(inputs)
        pairs = like(b.pick(inputs, range(2)), I16)(None)
        for half in range(2):  # The first two inputs of each quad go to one sum, and the last two to its neighbour.
            total = b.total(b.pick(inputs, [index for index in range(inputs.type.count) if index % 4 // 2 == half]))
            pairs = b.insert_element(pairs, b.trunc(b.mul(total, I32(-self.bias - self._centre)), I16), I32(half))
        return [b.bitcast(pairs, I32), b.mul(b.total(inputs), I32(self._centre))]

    def begin(self, corrections: Corrections) -> ir.Value:
        if not self._is_narrow:
            return super().begin(corrections)
        return self._b.reinterpret(corrections(0), I16) if self.bias + self._centre else ir.VectorType(I16, 16)(None)

    def add(self, total: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
        b = self._b
        if not self._is_narrow:
            inputs = b.intrinsic("x86.avx2.psign.b", inputs.type, inputs, weights)
            weights = b.intrinsic("abs.v32i8", weights.type, weights, ir.IntType(1)(0))
        pairs = b.intrinsic("x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), weights, inputs)
        return b.add(total, pairs if self._is_narrow else self._widen(pairs))

    def finish(self, total: ir.Value, corrections: Corrections) -> ir.Value:
        if not self._is_narrow:
            return total
        return self._b.add(self._widen(total), corrections(1)) if self._centre else self._widen(total)

    def _widen(self, pairs: ir.Value) -> ir.Value:
        return self._b.intrinsic("x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs, each(pairs, 1))

    def _look_up(self, table: ir.Value, codes: ir.Value) -> ir.Value:
        return self._b.intrinsic("x86.avx2.pshuf.b", codes.type, table, codes)


class AvxVnni(Dots):
    """vpdpbusd adds four products of an unsigned and a signed byte to an int32."""

    lanes, height, constraint, signed = 8, 6, "x", False

    def add(self, total: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
        quads = (self._b.reinterpret(weights, I32), self._b.reinterpret(inputs, I32))
        return self._b.intrinsic(f"x86.avx512.vpdpbusd.{32 * self.lanes}", total.type, total, *quads)

    def _look_up(self, table: ir.Value, codes: ir.Value) -> ir.Value:
        return self._b.intrinsic("x86.avx2.pshuf.b", codes.type, table, codes)


class Avx512Vnni(AvxVnni):
    lanes, height, constraint = 16, 8, "v"

    def _look_up(self, table: ir.Value, codes: ir.Value) -> ir.Value:
        return self._b.intrinsic("x86.avx512.pshuf.b.512", codes.type, table, codes)


class Neon(Dots):
    """For an Arm with no dot product: a product of signed bytes fits 16 bits, and neighbours are added in 32."""

    lanes, height, constraint, signed = 4, 4, "w", True

    def add(self, total: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
        b = self._b
        products = b.mul(b.sext(weights, like(weights, I16)), b.sext(inputs, like(inputs, I16)))
        sums = b.sext(products, like(products, I32))
        while sums.type.count > self.lanes:
            sums = b.add(*(b.pick(sums, range(first, sums.type.count, 2)) for first in (0, 1)))
        return b.add(total, sums)

    def _look_up(self, table: ir.Value, codes: ir.Value) -> ir.Value:
        return self._b.intrinsic("aarch64.neon.tbl1.v16i8", codes.type, table, codes)


class NeonDot(Neon):
    """sdot adds four products of signed bytes to an int32."""

    def add(self, total: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
        return self._b.intrinsic("aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights, inputs)


def best_dots(features: set[str]) -> type[Dots]:
    """The fastest kind for a CPU with these features of LLVM's."""
    if {"+avx512vnni", "+avx512bw"} <= features:
        return Avx512Vnni
    if "+avx2" in features:
        return AvxVnni if "+avxvnni" in features else Avx2
    return NeonDot if "+dotprod" in features else Neon
