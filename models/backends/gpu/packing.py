"""How a quantised matrix lies on the card: int32 [outputs, words], with all that a row needs in that row.

A row is a few *planes*, one after another. A plane is an array of fields of 1 to 32 bits, lowest field first in each
word. Codes of 5 and 6 bits take two planes, and each factor of the scale and of the offset takes one, in its own type.
So rows are joined and interleaved like those of floats, and every load is whole words, which Triton fetches ahead.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from foredraft.models.weights.names import type_name
from foredraft.models.weights.quantized import Factor, Quantized

MOST_DEPTH = 128  # The inputs that a kernel unpacks at once are a power of two from 32 to this.
_ALIGNMENT = 4  # In words: a plane begins where a 16-byte load may.
_CODE_PLANES = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # The bits in each, lowest first.


@dataclass(frozen=True)
class Plane:
    start: int  # In words, within the row.
    words: int
    bits: int  # Of a field.
    span: int = 1  # The inputs that share a field. It divides MOST_DEPTH, or is a multiple of it.
    kind: str = "code"  # Or a factor's type, by torch's name.
    divides: bool = False


@dataclass(frozen=True)
class PackedFormat:
    """What a kernel is compiled for. Matrices with equal formats can be stacked."""

    inputs: int  # The stored ones.
    words: int  # Of a row.
    codes: tuple[Plane, ...]
    scales: tuple[Plane, ...]
    offsets: tuple[Plane, ...]
    group: int  # The least span of a factor.
    zero: int  # The level is the code less this, or with a table its entry less this.
    table: tuple[int, ...]  # Four int32, each with four unsigned entries.
    is_e4m3: bool
    unit: float

    @classmethod
    def of(cls, rows: Quantized) -> "PackedFormat":
        book, inputs, end = rows.codebook, rows.codes.shape[1], 0

        def next_plane(bits: int, span: int = 1, kind: str = "code", divides: bool = False) -> Plane:
            nonlocal end
            words = math.ceil(math.ceil(inputs / span) * bits / 32 / _ALIGNMENT) * _ALIGNMENT
            end += words
            return Plane(end - words, words, bits, span, kind, divides)

        def factor_plane(factor: Factor) -> Plane:
            # A span such as 96 would end inside a kernel's step, so its numbers are repeated.
            span = math.gcd(factor.span, MOST_DEPTH) if factor.span % MOST_DEPTH else factor.span
            dtype = factor.values.dtype
            return next_plane(8 * dtype.itemsize, span, type_name(dtype), factor.divides)

        codes = tuple(map(next_plane, _CODE_PLANES[book.bits]))
        scales, offsets = tuple(map(factor_plane, rows.scales)), tuple(map(factor_plane, rows.offsets))
        group = min(plane.span for plane in scales + offsets)
        zero = 128 if book.table else book.zero
        entries = bytes(level + zero for level in book.table)
        table = tuple(int.from_bytes(entries[at : at + 4], "little", signed=True) for at in range(0, len(entries), 4))
        return cls(inputs, end, codes, scales, offsets, group, zero, table, book.is_e4m3, book.unit)

    def pack(self, rows: Quantized) -> torch.Tensor:
        """int32 [rows, words], on the host."""
        packed = torch.zeros((len(rows.codes), 4 * self.words), dtype=torch.uint8)
        contents = [_squeeze(rows.codes >> 4 * at, plane.bits) for at, plane in enumerate(self.codes)]
        for plane, factor in zip(self.scales + self.offsets, (*rows.scales, *rows.offsets), strict=True):
            values = factor.every(plane.span, self.inputs).values
            contents.append(values.flatten().view(torch.uint8).view(len(values), -1))
        for plane, content in zip(self.codes + self.scales + self.offsets, contents, strict=True):
            packed[:, 4 * plane.start : 4 * plane.start + content.shape[1]] = content
        return packed.view(torch.int32)


def _squeeze(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The lowest `bits` of each of uint8 [rows, inputs], side by side in bytes."""
    fields = F.pad(codes & (2**bits - 1), (0, -codes.shape[1] % (8 // bits)))
    while bits < 8:
        pairs = fields.contiguous().view(torch.int16)
        fields, bits = (pairs | pairs >> (8 - bits)).to(torch.uint8), 2 * bits
    return fields
