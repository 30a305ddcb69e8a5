"""Looks up rows of a table, which may be packed."""

import torch
import triton
import triton.language as tl

from foredraft.models.backends.gpu.packing import MOST_DEPTH
from foredraft.models.backends.gpu.placement import Stack
from foredraft.models.backends.gpu.unpacking import dequantize
from foredraft.models.weights.names import type_name

_ROWS = 16


def look_up(table: Stack, indices: torch.Tensor, width: int) -> torch.Tensor:
    """float32 [indices, width]. The values are rounded to the table's `dtype`, as a dense table's are."""
    if table.format is None:
        return table.values.index_select(0, indices).float()
    out = table.values.new_empty((len(indices), width), dtype=torch.float32)
    grid = (triton.cdiv(len(indices), _ROWS), triton.cdiv(table.stored_inputs, MOST_DEPTH))
    rounded_to = getattr(tl, type_name(table.dtype))
    _look_up[grid](
        table.values, table.sources, indices, out, len(indices), width, table.format, rounded_to, _ROWS, MOST_DEPTH,
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _look_up(
    table, sources, indices, out, rows, width,
    FORMAT: tl.constexpr, ROUNDED_TO: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    starts = table + tl.load(indices + row, row < rows, 0).to(tl.int64) * FORMAT.words
    values = dequantize(starts, row < rows, tl.program_id(1), FORMAT, DEPTH).to(ROUNDED_TO).to(tl.float32)
    column = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    if sources is not None:
        column = tl.load(sources + column, column < FORMAT.inputs, -1)
    has_column = (column >= 0) & (column < width)
    tl.store(out + row[:, None] * width + column[None, :], values, (row < rows)[:, None] & has_column[None, :])
