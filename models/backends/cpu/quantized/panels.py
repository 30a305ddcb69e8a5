"""Quantised matrices, packed as the tiles read them."""

from collections.abc import Sequence

import numpy as np

from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.quantized.layout import Layout, padded_sources, stored_inputs
from foredraft.models.backends.cpu.quantized.native import functions_for
from foredraft.models.backends.cpu.quantized.product import PackedQuantized, read_rows
from foredraft.models.backends.cpu.quantized.rows import record_bytes
from foredraft.models.backends.cpu.records import record_array
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.quantized import GROUP, NO_SOURCE


class QuantizedPanels:
    """The panels of `outputs` rows, all of which are stored like the first row of `matrix`."""

    def __init__(self, matrix: QuantizedMatrix, outputs: int) -> None:
        sample = matrix.rows(range(1)).read()
        self._layout, self._sources = Layout.of(sample), padded_sources(sample)
        self._width, self.inputs, self.outputs = matrix.inputs, stored_inputs(sample), outputs
        self._shape = (-(-outputs // LANES), self.inputs // self._layout.block, self._layout.block_bytes)
        self.size = int(np.prod(self._shape))  # In bytes.

    def is_stored_like(self, other: "QuantizedPanels") -> bool:
        return self._layout == other._layout and np.array_equal(self._sources, other._sources)

    def place(self, memory: np.ndarray) -> None:
        """Takes `size` bytes of zeros, and makes the `record`."""
        self._panels, self._functions = memory.reshape(self._shape), functions_for(self._layout)
        self.record = PackedQuantized(
            round_row=self._functions.round_row,
            multiply=self._functions.multiply,
            record_bytes=record_bytes(self._layout),
            sources=self._sources.ctypes.data,
            inputs=self.inputs,
            steps=self.inputs // GROUP,
            blocks=self._shape[1],
            outputs=self.outputs,
            panels=self._panels.ctypes.data,
            panel_stride=self._panels.strides[0],
        )
        self._record = record_array(PackedQuantized, [self.record])[0]  # As a kernel takes it.

    def pack(self, pieces: Sequence[QuantizedMatrix], rows: range) -> None:
        """Copies `rows`, which are whole panels and consist of these pieces."""
        self._layout.pack([piece.read() for piece in pieces], self._panels[rows.start // LANES : rows.stop // LANES])

    def read_rows(self, outputs: np.ndarray) -> np.ndarray:
        """The weights of these outputs: float32 [outputs, the matrix's inputs]."""
        if outputs.min() < 0 or outputs.max() >= self.outputs:  # The kernel checks no bounds.
            raise IndexError(f"the table has only {self.outputs} rows")
        rows = np.empty((len(outputs), self.inputs), np.float32)
        read_rows(self._functions.read_row, self._record, outputs, rows)
        if self._layout.gathers:
            return rows[:, self._sources.argsort()[np.count_nonzero(self._sources == NO_SOURCE) :]]
        return rows[:, : self._width]
