"""The KV cache of the CPU kernels, and the way from segments to places in it."""

import math
from collections.abc import Sequence

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.models.backends.cpu.attention import FORK, QUERIES_PER_TASK, Rows, Workspace
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.packing import allocate, padded
from foredraft.models.families import Shape


class Cache:
    def __init__(self, shape: Shape, heads: int, threads: int) -> None:
        self._context_length = shape.context_length
        sharing = heads // shape.kv_heads
        self._rows_per_run = max(QUERIES_PER_TASK // sharing, 1)
        widths = (shape.head_size, padded(shape.context_length) + LANES, padded(shape.head_size))
        self.workspace = Workspace(*(np.zeros((threads, self._rows_per_run * sharing, w), np.float32) for w in widths))
        # The spare plane keeps the pages' stride off a power of two, which would crowd them into a few cache sets.
        self._page_shape = (shape.layers * shape.kv_heads + 1, 2, PAGE_SIZE * padded(shape.head_size))
        self.page_bytes = 4 * math.prod(self._page_shape)
        self.reserve(1)

    def reserve(self, pages: int) -> None:
        self.kv = allocate((pages, *self._page_shape), np.float32)

    def locate(self, segments: Sequence[Segment], positions: np.ndarray) -> Rows:
        """The kernels check no bounds, so everything that they will index by is checked here."""
        runs: list[tuple[int, int, int, int, int]] = []
        pages: list[int] = []
        row = 0
        for segment in segments:
            segment.check(self._context_length)
            count, end = len(segment.tokens), segment.end
            for first in range(0, count, self._rows_per_run):
                fork = -1 if first or segment.fork is None else segment.fork
                runs.append((row + first, min(self._rows_per_run, count - first), len(pages), fork, end))
            pages += segment.pages[: pages_for(end)]
            row += count
        table = np.array(pages, np.int64)
        if table.min() < 0 or max(table.max(), *(run[FORK] for run in runs)) >= len(self.kv):
            raise ValueError("a segment names a page outside the KV cache")
        return Rows(positions, np.array(runs, np.int64), table)
