"""The one form that every quantised format is read into: a checkpoint's own codes and scales, unchanged.

    weight = scale × level(code) − offset

Neighbouring inputs of a row share a scale and an offset. Each of the two is a product of *factors*, since many formats
store a small number for every 32 weights and a precise one for every 256.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

GROUP = 32  # The inputs that the kernels sum at once, unless a scale covers only half as many.
WHOLE_ROW = 2**30  # The span of a factor that a row has only one of.
NO_SOURCE = -1
FACTOR_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.float8_e8m0fnu)
# Looking these up is five times as fast as torch's conversion.
_E4M3_LEVELS = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


@dataclass(frozen=True)
class Codebook:
    """The level that each code stands for."""

    bits: int  # 4, 5, 6 or 8.
    zero: int = 0  # The level is the code less this,
    table: tuple[int, ...] = ()  # unless a table of 16 int8 gives it,
    is_e4m3: bool = False  # or the code is itself a float.
    unit: float = 1.0  # A power of two that goes into every scale, so that the levels can be whole numbers.

    def levels(self, codes: torch.Tensor) -> torch.Tensor:
        """The levels of uint8 codes, in float32."""
        if not (self.is_e4m3 or self.table):
            return codes.float().sub_(self.zero)
        table = _E4M3_LEVELS if self.is_e4m3 else torch.tensor(self.table, dtype=torch.float32)
        return table.index_select(0, codes.flatten().int()).view(codes.shape)


INT8 = Codebook(8, zero=128)  # A signed byte becomes its code by flipping the top bit.
INT4 = Codebook(4, zero=8)
E2M1 = Codebook(4, table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), unit=0.5)
E4M3 = Codebook(8, is_e4m3=True)


class Factor(NamedTuple):
    """One number for each `span` inputs of each row."""

    values: torch.Tensor  # [rows, ceil(inputs / span)], in one of FACTOR_TYPES.
    span: int  # 16, a multiple of GROUP, or WHOLE_ROW.
    divides: bool = False  # The product so far is divided by it, and not multiplied.

    def every(self, span: int, inputs: int) -> "Factor":
        """The same numbers, repeated for each `span` of so many `inputs`. `span` must divide its own."""
        return self.at(torch.arange(0, inputs, span), span)

    def at(self, starts: torch.Tensor, span: int) -> "Factor":
        """A factor whose spans have the numbers of the inputs `starts`. Past the end they have the last."""
        places = (starts // self.span).clamp_(max=self.values.shape[1] - 1)
        raw = self.values.view(_SAME_SIZE[self.values.dtype.itemsize])  # torch cannot index every 8-bit float.
        return self._replace(values=take_columns(raw, places).view(self.values.dtype), span=span)


_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False)
class Quantized:
    """Some rows of a quantised matrix, in memory, with one code to a byte."""

    codebook: Codebook
    codes: torch.Tensor  # uint8 [rows, stored inputs]
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...] = ()  # With none, the offset is 0.
    # int64 [stored inputs]: the input that each column of codes multiplies, or NO_SOURCE. None: they are in order.
    # GPTQ's activation order scatters a group over the row, and sorting its columns brings it together again.
    sources: torch.Tensor | None = None

    @property
    def group(self) -> int:
        """How many inputs the kernels sum before they scale."""
        return math.gcd(GROUP, *(factor.span for factor in (*self.scales, *self.offsets)))

    def group_scales(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """[rows, groups]."""
        return self._product(self.scales, self.codebook.unit, dtype)

    def group_offsets(self, dtype: torch.dtype = torch.float32) -> torch.Tensor | None:
        return self._product(self.offsets, 1.0, dtype) if self.offsets else None

    def dense(self) -> torch.Tensor:
        """The weights in float32, with the inputs in their own order."""
        inputs = self.codes.shape[1]
        codes = F.pad(self.codes, (0, -inputs % self.group)) if inputs % self.group else self.codes
        # Formats define (level − zero point) × scale, which rounds once. The two products that stand for it here are
        # exact in float32 if the scale has 16 bits, and else only in float64.
        needs_double = any(factor.values.dtype == torch.float32 for factor in self.offsets)
        exact = torch.float64 if needs_double else torch.float32
        groups = self.codebook.levels(codes).to(exact).unflatten(1, (-1, self.group))
        groups *= self.group_scales(exact)[..., None]
        if (offsets := self.group_offsets(exact)) is not None:
            groups -= offsets[..., None]
        weights = groups.float().flatten(1)[:, :inputs]
        if self.sources is None:
            return weights
        return take_columns(weights, self.sources.argsort()[(self.sources == NO_SOURCE).sum() :])

    def columns(self, kept: range) -> "Quantized":
        """The weights of the inputs `kept`. A group that is cut through is filled up with columns of no source."""
        factors = (*self.scales, *self.offsets)
        is_clean_cut = kept.start % self.group == 0 or all(factor.span == WHOLE_ROW for factor in factors)
        if self.sources is None and is_clean_cut:
            starts = torch.arange(kept.start, kept.stop, self.group)

            def cut(factor: Factor) -> Factor:
                span = factor.span if factor.span == WHOLE_ROW else math.gcd(factor.span, kept.start)
                return factor.at(starts[:: max(span // self.group, 1)], span)

            codes = self.codes[:, kept.start : kept.stop]
            return Quantized(self.codebook, codes, tuple(map(cut, self.scales)), tuple(map(cut, self.offsets)))
        sources = torch.arange(self.codes.shape[1]) if self.sources is None else self.sources
        is_kept = (sources >= kept.start) & (sources < kept.stop)
        return self._regrouped(torch.where(is_kept, sources - kept.start, NO_SOURCE))

    def _regrouped(self, sources: torch.Tensor) -> "Quantized":
        """Only the columns that have one of these new `sources`, in as few groups as their scales allow."""
        shared = math.gcd(*(factor.span for factor in (*self.scales, *self.offsets) if factor.span != WHOLE_ROW))
        (columns,) = torch.nonzero(sources != NO_SOURCE, as_tuple=True)
        _, counts = torch.unique_consecutive(columns // (shared or WHOLE_ROW), return_counts=True)
        runs = [F.pad(run, (0, -len(run) % self.group), value=NO_SOURCE) for run in columns.split(counts.tolist())]
        columns = torch.cat(runs)

        def cut(factor: Factor) -> Factor:
            return factor if factor.span == WHOLE_ROW else factor.at(columns[:: self.group], self.group)

        scales, offsets = tuple(map(cut, self.scales)), tuple(map(cut, self.offsets))
        sources = torch.where(columns == NO_SOURCE, NO_SOURCE, sources[columns])
        codes = take_columns(self.codes, columns.clamp(min=0))
        return replace(self, codes=codes, scales=scales, offsets=offsets, sources=sources)

    def _product(self, factors: tuple[Factor, ...], start: float, dtype: torch.dtype) -> torch.Tensor:
        product = torch.tensor(start, dtype=dtype)
        for factor in factors:
            values = factor._replace(values=factor.values.to(dtype)).every(self.group, self.codes.shape[1]).values
            product = product / values if factor.divides else product * values
        return product


def take_columns(values: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """`values[:, columns]`, several times as fast."""
    return values.gather(1, columns.expand(len(values), -1))
