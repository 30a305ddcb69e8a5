"""Where the codes and factors of a quantised matrix lie in memory.

A *panel* holds 16 outputs, as a run of *blocks* of up to 256 inputs. A block begins with its factors, each as
[spans][16 outputs] in its own type, and goes on with one *step* for every 32 inputs. A step is as many cache lines as
a code has bits. Each line is [16 outputs][4 bytes], since one instruction multiplies a *quad* of four inputs:

| bits | the lines of a step, for its quads 0 to 7                                  |
|------|----------------------------------------------------------------------------|
| 8    | one for each quad                                                          |
| 4    | one for every two quads, the first of them in the low halves of the bytes  |
| 5    | as for 4, and then one in which bit q of each byte is quad q's fifth       |
| 6    | as for 4, and then two, each with the top two bits of four quads           |

Codes that are floats are multiplied one input at a time, so their step is [32 inputs][16 outputs].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.tile import LINE
from foredraft.models.weights.quantized import GROUP, NO_SOURCE, Codebook, Factor, Quantized

QUADS = GROUP // 4  # In a step.
_LARGEST_BLOCK = 256


class FactorLayout(NamedTuple):
    dtype: torch.dtype
    span: int  # It divides the block.
    divides: bool


@dataclass(frozen=True)
class Layout:
    """All that a kernel is compiled for."""

    codebook: Codebook
    block: int  # In inputs.
    group: int
    scales: tuple[FactorLayout, ...]
    offsets: tuple[FactorLayout, ...]
    gathers: bool  # Whether the columns have `sources`.

    @classmethod
    def of(cls, weights: Quantized) -> "Layout":
        block = math.gcd(stored_inputs(weights), _LARGEST_BLOCK)

        def describe(factor: Factor) -> FactorLayout:
            return FactorLayout(factor.values.dtype, math.gcd(factor.span, block), factor.divides)

        scales, offsets = tuple(map(describe, weights.scales)), tuple(map(describe, weights.offsets))
        return cls(weights.codebook, block, weights.group, scales, offsets, weights.sources is not None)

    @cached_property
    def factor_starts(self) -> list[int]:
        """Where in a block each factor begins, the scales' first, and where the last one ends."""
        sizes = (self.block // factor.span * LANES * factor.dtype.itemsize for factor in (*self.scales, *self.offsets))
        return list(accumulate(sizes, initial=0))

    @property
    def codes_start(self) -> int:
        return -(-self.factor_starts[-1] // LINE) * LINE

    @property
    def step_bytes(self) -> int:
        return self.codebook.bits * LINE

    @property
    def block_bytes(self) -> int:
        return self.codes_start + self.block // GROUP * self.step_bytes

    def pack(self, pieces: Sequence[Quantized], panels: np.ndarray) -> None:
        """Copies the pieces' rows, one under another, into uint8 [panels, blocks, bytes of a block]."""
        count, blocks, _ = panels.shape
        inputs = blocks * self.block
        for index, (_, span, _) in enumerate((*self.scales, *self.offsets)):
            values = [(*piece.scales, *piece.offsets)[index].every(span, inputs).values for piece in pieces]
            raw = _stacked([part.contiguous().view(torch.uint8) for part in values], count * LANES)
            by_block = raw.view(f"u{values[0].itemsize}").reshape(count, LANES, blocks, -1).transpose(0, 2, 3, 1)
            _fill(panels[:, :, self.factor_starts[index] : self.factor_starts[index + 1]], by_block)

        codes = _stacked([piece.codes for piece in pieces], count * LANES, inputs)
        if not self.codebook.is_e4m3:
            codes = _lines(codes.view(np.uint32).reshape(len(codes), -1, QUADS), self.codebook.bits)
        _fill(panels[:, :, self.codes_start :], codes.reshape(count, LANES, blocks, -1).transpose(0, 2, 3, 1))


def stored_inputs(weights: Quantized) -> int:
    """How many columns the panels have: whole steps."""
    return -(-weights.codes.shape[1] // GROUP) * GROUP


def padded_sources(weights: Quantized) -> np.ndarray:
    """int32 [stored inputs], or nothing if the columns are in order."""
    if weights.sources is None:
        return np.zeros(0, np.int32)
    return F.pad(weights.sources, (0, -len(weights.sources) % GROUP), value=NO_SOURCE).int().numpy()


def _lines(quads: np.ndarray, bits: int) -> np.ndarray:
    """From uint32 [rows, steps, quads], with a code in each byte, to [rows, steps, lines]."""
    if bits == 8:
        return quads
    low = quads if bits == 4 else quads & 0x0F0F0F0F
    lines = low[..., 0::2] | low[..., 1::2] << 4
    if not (extra := bits - 4):
        return lines
    high = ((quads ^ low) >> 4).reshape(*quads.shape[:2], extra, -1)  # [rows, steps, lines, the quads of a line]
    return np.concatenate([lines, sum(high[..., place] << place * extra for place in range(high.shape[3]))], 2)


def _stacked(parts: Sequence[torch.Tensor], rows: int, columns: int = 0) -> np.ndarray:
    """The parts one under another, filled up with zeros to at least this size."""
    values = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    padding = (0, max(columns - values.shape[1], 0), 0, rows - len(values))
    return (F.pad(values, padding) if any(padding) else values).contiguous().numpy()


def _fill(memory: np.ndarray, values: np.ndarray) -> None:
    memory.view(values.dtype).reshape(values.shape, copy=False)[:] = values
