"""The runner for the compiled CPU kernels."""

from functools import partial

import numpy as np

from foredraft.decoding.batch import ONE_STATE, StateSizes
from foredraft.models.backends.cpu import machine
from foredraft.models.backends.cpu.cache import Cache
from foredraft.models.backends.cpu.experts import Visits
from foredraft.models.backends.cpu.interpreter import ADDRESS, run_steps
from foredraft.models.backends.cpu.lowering import Lowered, Lowering
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.packing import Arithmetic, allocate, padded
from foredraft.models.backends.cpu.settings import NO_WINDOW, Settings
from foredraft.models.backends.cpu.states import States
from foredraft.models.backends.cpu.team import Team
from foredraft.models.backends.cpu.weights import PackedWeights
from foredraft.models.group import Group
from foredraft.models.program.operations import narrowed
from foredraft.models.program.program import Program
from foredraft.models.runner import Batch, PackedRows, Result


class CpuRunner:
    """Runs a program on the tuned CPU kernels.

    It has its own copy of the weights, and keeps no reference to `program`.
    """

    warning = None

    def __init__(
        self,
        program: Program,
        threads: int,
        arithmetic: Arithmetic = Arithmetic.FLOAT32,
        group: Group | None = None,
        float16_cache: bool = False,
    ) -> None:
        self.shape = program.shape
        self.kernels = f"{machine.INSTRUCTION_SET}{arithmetic.value}{'-kv16' if float16_cache else ''}"
        self._team, self._cache = Team(threads), Cache(program, threads, float16_cache)
        self._states = States(program, threads)
        self.page_bytes, self.state_bytes = self._cache.page_bytes, self._states.bytes
        self.sliding = self._cache.sliding
        weights = PackedWeights(program, arithmetic)
        self._weights = weights.memory
        lowering = partial(Lowering, weights, Settings(self._cache, self._states), group)
        self._pass = _Pass(lowering().lower(program.operations, [program.output, program.features]))
        self._ingest = _Pass(lowering().lower(program.ingest)) if program.ingest else None
        self._windows = [attention.window for attention in program.attentions]

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        self._cache.reserve(pages, sliding_pages)
        self._states.reserve(states)

    def narrow_windows(self, by: int) -> None:
        self._pass.set_windows([narrowed(window, by) for window in self._windows])

    def run(self, batch: Batch) -> Result:
        batch.meanwhile()
        if self._ingest and batch.features is not None:
            self._ingest.run(batch, self._team, self._cache, self._states)
            return Result(())
        output, features = self._pass.run(batch, self._team, self._cache, self._states)
        assert output is not None
        return Result(output, None if features is None else features.copy())


class _Pass:
    """A lowered list of operations, with the memory of its buffers.

    Those for all rows are kept between passes. Those for the wanted rows are made anew, since the caller keeps one.
    """

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        # One more cache line a row keeps the strides off a power of two.
        self._strides = [padded(buffer.width) + LANES for buffer in lowered.buffers]
        self._table = np.array([(0, stride) for stride in self._strides], np.int64)
        self._arrays: dict[int, np.ndarray] = {}
        self._capacity = 0  # In rows.

    def set_windows(self, windows: list[int | None]) -> None:
        """Gives each attention, in order, another sliding window or none."""
        self._lowered.tables.attentions["window"] = [window or NO_WINDOW for window in windows]

    def run(self, batch: Batch, team: Team, cache: Cache, states: States) -> list[np.ndarray | None]:
        """Returns the outputs. One that is for all rows is valid only until the next pass."""
        lowered, packed = self._lowered, PackedRows.of(batch.segments)
        (rows, sliding_rows), walks = cache.locate(batch.segments, packed), states.locate(batch.segments)
        self._make_room(len(packed.tokens), len(packed.wanted))

        def view(number: int) -> np.ndarray:
            return self._arrays[number][: len(packed.tokens), : lowered.buffers[number].width]

        for stage in lowered.stages:
            if isinstance(stage, range):
                memory = (
                    self._table,
                    self._rounded,
                    self._visits,
                    cache.workspace,
                    cache.kv,
                    sliding_rows,
                    cache.sliding_kv,
                    walks,
                )
                team.run(run_steps, lowered.tables, stage.start, stage.stop, rows, *memory, alone=batch.background)
            elif len(target := view(stage.target)):
                target[:] = stage.function(batch, packed, *map(view, stage.sources))
        return [None if number is None else view(number) for number in lowered.outputs]

    def _make_room(self, rows: int, wanted: int) -> None:
        grows = rows > self._capacity
        for number, (buffer, stride) in enumerate(zip(self._lowered.buffers, self._strides, strict=True)):
            if buffer.wanted_only or grows:
                make, count = (np.zeros, wanted) if buffer.wanted_only else (allocate, rows)
                self._arrays[number] = make((count * buffer.visits, stride), np.float32)
                self._table[number, ADDRESS] = self._arrays[number].ctypes.data
        if grows:
            tables, visits = self._lowered.tables, rows * max(buffer.visits for buffer in self._lowered.buffers)
            linears, quantized = tables.linears, tables.quantized
            row_bytes = max([*(2 * linears["inputs"]), *(quantized["steps"] * quantized["record_bytes"])])
            # The spare line is for a row's scale.
            self._rounded = allocate((visits, row_bytes // 4 + LANES), np.float32)
            self._visits = Visits.room(visits, experts=len(tables.expert_products))
            self._capacity = rows
