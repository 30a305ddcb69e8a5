"""Exact sums of products of bytes, in the instructions of each CPU. All give the same integers.

A register holds a quad of weights for each of `lanes` outputs, and the inputs' quad is repeated to match. A weight's
byte is its level plus a *bias*, which makes it fit the instruction, and whoever starts the sum takes that off again.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from foredraft.models.backends.cpu.quantized.vectors import I16, I32, VectorBuilder, each, like
from foredraft.models.weights.quantized import Codebook

LARGEST_INPUT = 127


class Dots(ABC):
    lanes: int

    def __init__(self, codebook: Codebook) -> None:
        self._codebook = codebook
        table = codebook.table
        self._largest_unsigned = max(table) - min(table) if table else 2**codebook.bits - 1
        self.signed = self._takes_signed()  # Whether the weights' bytes are.
        self._flips = self.signed and codebook.bits == 8
        if table:
            self.bias = 0 if self.signed else -min(table)
        else:
            self.bias = codebook.zero - (128 if self._flips else 0)

    def weights(self, b: VectorBuilder, codes: ir.Value) -> ir.Value:
        """The bytes that stand for these codes."""
        if table := self._codebook.table:
            return self._look_up(b, codes.type([level + self.bias for level in table] * (self.lanes // 4)), codes)
        return b.xor(codes, each(codes, 0x80)) if self._flips else codes

    @abstractmethod
    def add_products(
        self, b: VectorBuilder, start: ir.Value, weights: Sequence[ir.Value], inputs: Sequence[ir.Value]
    ) -> ir.Value:
        """`start`, which is int32 [lanes], plus the products of all these quads."""

    @abstractmethod
    def _takes_signed(self) -> bool: ...

    @abstractmethod
    def _look_up(self, b: VectorBuilder, table: ir.Value, codes: ir.Value) -> ir.Value: ...


class _X86(Dots):
    def _look_up(self, b: VectorBuilder, table: ir.Value, codes: ir.Value) -> ir.Value:
        return b.intrinsic(
            "x86.avx2.pshuf.b" if self.lanes == 8 else "x86.avx512.pshuf.b.512", codes.type, table, codes
        )


class Avx2(_X86):
    """vpmaddubsw adds two products of an unsigned and a signed byte in 16 bits, so small weights can add up there."""

    lanes = 8

    def _takes_signed(self) -> bool:
        """Two products of large unsigned weights would not fit, so their sign moves to the input instead."""
        return self._largest_unsigned > 128

    def add_products(
        self, b: VectorBuilder, start: ir.Value, weights: Sequence[ir.Value], inputs: Sequence[ir.Value]
    ) -> ir.Value:
        pairs = []
        for weight, quad in zip(weights, inputs, strict=True):
            if self.signed:
                quad = b.intrinsic("x86.avx2.psign.b", quad.type, quad, weight)
                weight = b.intrinsic("abs.v32i8", weight.type, weight, ir.IntType(1)(0))
            pairs.append(b.intrinsic("x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), weight, quad))
        fitting = (2**15 - 1) // (2 * LARGEST_INPUT * min(self._largest_unsigned, 128))
        narrow = [reduce(b.add, pairs[first : first + fitting]) for first in range(0, len(pairs), fitting)]
        return reduce(b.add, [b.intrinsic("x86.avx2.pmadd.wd", start.type, x, each(x, 1)) for x in narrow], start)


class Avx512Vnni(_X86):
    """vpdpbusd adds four products of an unsigned and a signed byte to an int32."""

    lanes = 16

    def _takes_signed(self) -> bool:
        return False

    def add_products(
        self, b: VectorBuilder, start: ir.Value, weights: Sequence[ir.Value], inputs: Sequence[ir.Value]
    ) -> ir.Value:
        name = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
        sums = [start, each(start, 0)]  # Two chains, since each instruction waits for the one before it.
        for index, quads in enumerate(zip(weights, inputs, strict=True)):
            chain = index // 4
            sums[chain] = b.intrinsic(name, start.type, sums[chain], *(b.reinterpret(quad, I32) for quad in quads))
        return b.add(*sums)


class AvxVnni(Avx512Vnni):
    lanes = 8


class Neon(Dots):
    """For an Arm with no dot product: a product of signed bytes fits 16 bits, and neighbours are added in 32."""

    lanes = 4

    def _takes_signed(self) -> bool:
        return True

    def _look_up(self, b: VectorBuilder, table: ir.Value, codes: ir.Value) -> ir.Value:
        return b.intrinsic("aarch64.neon.tbl1.v16i8", codes.type, table, codes)

    def add_products(
        self, b: VectorBuilder, start: ir.Value, weights: Sequence[ir.Value], inputs: Sequence[ir.Value]
    ) -> ir.Value:
        def add_neighbours(x: ir.Value) -> ir.Value:
            return b.add(*(b.pick(x, range(first, x.type.count, 2)) for first in (0, 1)))

        pairs = []
        for quads in zip(weights, inputs, strict=True):
            products = b.mul(*(b.sext(quad, like(quad, I16)) for quad in quads))
            pairs.append(add_neighbours(b.sext(products, like(products, I32))))
        return b.add(start, add_neighbours(reduce(b.add, pairs)))


class NeonDot(Neon):
    """sdot adds four products of signed bytes to an int32."""

    def add_products(
        self, b: VectorBuilder, start: ir.Value, weights: Sequence[ir.Value], inputs: Sequence[ir.Value]
    ) -> ir.Value:
        for quads in zip(weights, inputs, strict=True):
            start = b.intrinsic("aarch64.neon.sdot.v4i32.v16i8", start.type, start, *quads)
        return start


def best_dots(features: set[str]) -> type[Dots]:
    """The fastest kind for a CPU with these features of LLVM's."""
    if {"+avx512vnni", "+avx512bw"} <= features:
        return Avx512Vnni
    if "+avx2" in features:
        return AvxVnni if "+avxvnni" in features else Avx2
    return NeonDot if "+dotprod" in features else Neon
