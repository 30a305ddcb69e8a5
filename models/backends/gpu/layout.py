"""A batch as the kernels read it: tables at fixed addresses, which one copy fills."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

import numpy as np
import torch

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for

# A pass is padded to one of these numbers of rows, and each has its graph. A tile costs the same however full it is,
# but tensor parallelism sends every row, hence the first two.
BUCKETS = (4, 8, 16, 32, 64, 128, 256, 384, 512)
MAX_ROWS = BUCKETS[-1]


def bucket(rows: int) -> int:
    return next(size for size in BUCKETS if size >= rows)


def pieces(segments: Sequence[Segment], most: int = MAX_ROWS) -> Iterator[list[Segment]]:
    """The same work as passes of at most `most` rows each."""
    piece: list[Segment] = []
    room = most
    for s in segments:
        while len(s.tokens) > room:
            if room:
                first, s = s.split(room)
                piece.append(first)
            yield piece
            piece, room = [], most
        piece.append(s)
        room -= len(s.tokens)
    yield piece


def upload(destination: torch.Tensor, values: np.ndarray) -> None:
    """Copies `values` to the device, and does not wait.

    torch keeps a pinned block from reuse until its copy is over, so the host may run ahead.
    """
    source = torch.from_numpy(values)
    destination.copy_(source.pin_memory() if destination.is_cuda else source, non_blocking=True)


def fetch(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in pinned memory, which is valid after the next wait."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Layout:
    """The tables that describe a pass.

    A row of padding is token 0 at position 0. It has no slot and is in no run, so it never touches the cache. Some
    kernels leave it unwritten, so it may hold NaN from there on, which no other row ever reads.
    """

    def __init__(self, device: torch.device, context_length: int, rows_per_run: int) -> None:
        self._context_length, self.rows_per_run = context_length, rows_per_run
        # Every table starts on a multiple of 16 bytes.
        sizes = [4, *[MAX_ROWS] * 4, MAX_ROWS + 4, PAGE_SIZE * MAX_ROWS, 4 * MAX_ROWS, 2 * MAX_ROWS]
        self._starts = [0, *accumulate(sizes)]
        sizes.append(MAX_ROWS * pages_for(context_length))
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        (
            self.counts,  # Of rows, runs and forks.
            self.tokens,
            self.positions,
            self.offsets,  # Each row's place in its segment.
            self.wanted,  # The rows that are outputs.
            self.slot_bounds,  # Row r's key and value go to slots[slot_bounds[r] : slot_bounds[r + 1]].
            self.slots,  # Page * PAGE_SIZE + place in it.
            self.runs,  # Rows of one segment that attend together: first, count, start in `pages`, its horizon.
            self.forks,  # The page to copy, and where to.
            self.pages,
        ) = self._buffer.split(sizes)

    def fill(self, segments: Sequence[Segment], cache_pages: int) -> tuple[int, int]:
        """Returns the number of rows and of outputs. The kernels check no bounds, so they are checked here."""
        tokens: list[int] = []
        positions: list[int] = []
        offsets: list[int] = []
        wanted: list[int] = []
        slots: list[int] = []
        runs: list[int] = []
        forks: list[int] = []
        pages = array("i")
        inheritances = []
        for segment in segments:
            segment.check(self._context_length)
            row, count, start, end, own = len(tokens), len(segment.tokens), segment.start, segment.end, segment.pages
            tokens += segment.tokens
            positions += range(start, end)
            offsets += range(count)
            wanted += range(row + count - segment.outputs, row + count)
            slots += [own[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in range(start, end)]
            for first in range(0, count, self.rows_per_run):
                runs += (row + first, min(self.rows_per_run, count - first), len(pages), segment.horizon)
            if count and segment.fork is not None:
                forks += (segment.fork, own[start // PAGE_SIZE])
                inheritances.append((row, segment.fork))
            pages.extend(own[: pages_for(end)])
        rows, named = len(tokens), np.array(pages + array("i", forks))
        if rows > MAX_ROWS:
            raise ValueError(f"segments of {rows} rows do not fit one pass")
        if rows and (named.min() < 0 or named.max() >= cache_pages):
            raise ValueError("a segment names a page outside the KV cache")

        bounds, slots = _with_inherited(slots, inheritances) if forks else (range(rows + 1), slots)
        counts = (rows, len(runs) // 4, len(forks) // 2)
        packed = np.zeros(self._starts[-1] + len(pages), np.int32)
        tables: list[Sequence[int]] = [counts, tokens, positions, offsets, wanted, bounds, slots, runs, forks, pages]
        for start, table in zip(self._starts, map(np.asarray, tables), strict=True):
            packed[start : start + len(table)] = table
        upload(self._buffer[: len(packed)], packed)
        return rows, len(wanted)


def _with_inherited(slots: list[int], forks: list[tuple[int, int]]) -> tuple[Sequence[int], list[int]]:
    """The bounds and the slots of `Layout`, for a pass with forks.

    Pages are copied before the pass, so a row that a fork inherits from this very pass is stored in both pages. `forks`
    has the first row of each, and the page that it comes from.
    """
    places = [[slot] for slot in slots]
    writers: dict[int, int] = {}
    seen = 0
    for row, source in forks:
        writers.update(zip(slots[seen:row], range(seen, row), strict=True))
        seen = row
        page, inherited = divmod(slots[row], PAGE_SIZE)
        for offset in range(inherited):
            if (writer := writers.get(source * PAGE_SIZE + offset)) is not None:
                writers[page * PAGE_SIZE + offset] = writer
                places[writer].append(page * PAGE_SIZE + offset)
    return [0, *accumulate(map(len, places))], list(chain.from_iterable(places))
