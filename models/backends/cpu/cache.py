"""The KV cache of the CPU kernels, and the way from segments to places in it."""

from collections.abc import Sequence

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.models.backends.cpu.attention import FORK, QUERIES_PER_TASK, Rows, Workspace
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.packing import allocate, padded
from foredraft.models.program.program import Program
from foredraft.models.runner import NO_SLIDING, PackedRows, Sliding


class Cache:
    """A program's keys and values.

    The sliding planes lie in memory of their own, since a text may hold fewer of their pages.
    """

    def __init__(self, program: Program, threads: int, float16: bool) -> None:
        self.value_bytes = 2 if float16 else 4
        self.planes, self._context_length = program.planes, program.shape.context_length
        sharing = max(attention.heads.queries // attention.heads.kv for attention in program.attentions)
        self._rows_per_run = max(QUERIES_PER_TASK // sharing, 1)
        head_size = max(plane.head_size for plane in self.planes)
        widths = (head_size, padded(self._context_length) + LANES, padded(head_size))
        self.workspace = Workspace(*(np.zeros((threads, self._rows_per_run * sharing, w), np.float32) for w in widths))

        def words_of_head(size: int) -> int:
            return 2 * PAGE_SIZE * padded(size) * self.value_bytes // 4

        self.plane_offsets, used = [], [0, 0]  # The second is for the sliding planes, here and below.
        for plane in self.planes:
            self.plane_offsets.append(used[plane.slides])
            used[plane.slides] += plane.kv_heads * words_of_head(plane.head_size)
        # A spare head keeps the pages' stride off a power of two, which would crowd them into a few cache sets.
        self._page_words = [words + words_of_head(head_size) if words else 1 for words in used]
        self.page_bytes = 4 * sum(words for words in self._page_words if words > 1)
        self.sliding = Sliding(program.window, 4 * self._page_words[1]) if used[1] else NO_SLIDING
        self.reserve(1)

    def reserve(self, pages: int, sliding_pages: int | None = None) -> None:
        self.kv = allocate((pages, self._page_words[0]), np.float32)
        self.sliding_kv = allocate((sliding_pages or pages, self._page_words[1]), np.float32)

    def locate(self, segments: Sequence[Segment], packed: PackedRows) -> tuple[Rows, Rows]:
        """The places in `kv` and in `sliding_kv`."""
        rows = self._locate(segments, packed, len(self.kv))
        if not self.sliding.window:
            return rows, rows
        return rows, self._locate([segment.in_sliding_layers() for segment in segments], packed, len(self.sliding_kv))

    def _locate(self, segments: Sequence[Segment], packed: PackedRows, reserved: int) -> Rows:
        """The places of the rows among so many `reserved` pages.

        The kernels check no bounds, so everything that they will index by is checked here.
        """
        runs: list[tuple[int, int, int, int, int]] = []
        pages: list[int] = []
        row = 0
        for segment in segments:
            segment.check(self._context_length)
            count, end = len(segment.tokens), segment.end
            for first in range(0, count, self._rows_per_run):
                fork = -1 if first or segment.fork is None else segment.fork
                runs.append((row + first, min(self._rows_per_run, count - first), len(pages), fork, segment.horizon))
            pages += segment.pages[: pages_for(end)]
            row += count
        table = np.array(pages, np.int64)
        if table.min() < 0 or max(table.max(), *(run[FORK] for run in runs)) >= reserved:
            raise ValueError("a segment names a page outside the KV cache")
        return Rows(packed.positions, packed.offsets, packed.wanted, np.array(runs, np.int64), table)
