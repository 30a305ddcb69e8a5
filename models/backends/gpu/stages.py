"""A program's pass as launches between fixed buffers. Each `run_` method is a stage that a graph can record."""

from collections.abc import Sequence
from functools import partial

import torch

from foredraft.decoding.batch import NO_STATE, PAGE_SIZE, Segment, StateSizes
from foredraft.models.backends.gpu.attention import rows_per_run
from foredraft.models.backends.gpu.cache import copy_forks
from foredraft.models.backends.gpu.layout import MAX_ROWS, Layout
from foredraft.models.backends.gpu.lowering import Lowering, Multiply, Pass, as_parts, summed
from foredraft.models.backends.gpu.rowwise import add_up
from foredraft.models.backends.gpu.walks import Walks
from foredraft.models.backends.launches import Launch, Launches
from foredraft.models.backends.torch.recurrence import StatePlane
from foredraft.models.group import Group
from foredraft.models.program.program import Plane, Program


class Stages:
    """A program's stages and their memory.

    The layers run on a bucket of all rows, and the head on a bucket of the wanted ones.
    """

    def __init__(self, program: Program, device: torch.device, multiply: Multiply, group: Group | None) -> None:
        def buffer(width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.zeros((MAX_ROWS, width), dtype=dtype, device=device)

        self._planes, self._device, self._dtype = program.planes, device, program.dtype
        run = min((rows_per_run(attention.heads, program.dtype) for attention in program.attentions), default=MAX_ROWS)
        self.layout = layout = Layout(device, program.shape.context_length, run)
        has_sliding = any(plane.slides for plane in self._planes)
        self._sliding_layout = Layout(device, program.shape.context_length, run) if has_sliding else None
        self._layouts = [(self._sliding_layout if plane.slides else None) or layout for plane in self._planes]
        self._state_planes, self._walks = program.state_planes, Walks(device)
        self.given_features = buffer(program.input_width)
        self.features = None if program.features is None else buffer(program.features.width)
        self.output = buffer(program.output.width)
        self._hidden = hidden = buffer(program.wanted.width, program.dtype)  # From the layers to the head.

        lowering = Lowering(device, program.dtype, multiply, group)
        launches = lowering.lower(program.operations)
        split = next(index for index, launch in enumerate(launches) if program.wanted in launch.results)
        gather = Launch(lambda p: hidden.index_select(0, layout.wanted[: len(p.tokens)]), [], [program.wanted])
        self._layers = Launches(launches[:split], [*program.wanted.inputs, program.features])
        self._head = Launches([gather, *launches[split + 1 :]], [program.output])
        self._ingest = Launches(lowering.lower(program.ingest))
        self.narrowing = 0
        self.reserve(0)

    def reserve(self, pages: int, states: StateSizes = NO_STATE, sliding_pages: int | None = None) -> None:
        """Makes new caches and states. Planes of one shape share a tensor, so one launch copies a fork in all."""
        self._pages, self._sliding_pages, self._reserved = pages, sliding_pages or pages, states
        self._caches = {plane: self._empty_cache(plane) for plane in dict.fromkeys(self._planes)}
        self._views = [self._caches[plane][self._planes[:at].count(plane)] for at, plane in enumerate(self._planes)]
        empty = partial(torch.empty, dtype=torch.float32, device=self._device)
        self._states = [
            StatePlane(empty(states.slots, slot_floats), empty(states.entries, entry_floats))
            for slot_floats, entry_floats in self._state_planes
        ]

    def fill(self, segments: Sequence[Segment]) -> tuple[int, int]:
        """Describes the next pass to the kernels. Returns its number of rows and of outputs."""
        counts = self.layout.fill(segments, self._pages)
        if self._sliding_layout:
            self._sliding_layout.fill([segment.in_sliding_layers() for segment in segments], self._sliding_pages)
        if self._states:
            self._walks.fill(segments, self._reserved)
        return counts

    def run_layers(self, rows: int) -> None:
        self._copy_forks()
        hidden, features = self._layers.run(self._pass(rows))
        self._hidden[:rows].copy_(summed(hidden))
        if self.features is not None:
            add_up(as_parts(features), self.features[:rows])

    def run_head(self, outputs: int) -> None:
        (output,) = self._head.run(self._pass(outputs))
        add_up(as_parts(output), self.output[:outputs])

    def run_ingest(self, rows: int) -> None:
        self._copy_forks()
        self._ingest.run(self._pass(rows))

    def _empty_cache(self, plane: Plane) -> torch.Tensor:
        """The keys and values of all planes that have the shape of this one."""
        pages = self._sliding_pages if plane.slides else self._pages
        shape = (self._planes.count(plane), 2, pages, plane.kv_heads, PAGE_SIZE, plane.head_size)
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def _copy_forks(self) -> None:
        for plane, cache in self._caches.items():
            copy_forks(cache, self._layouts[self._planes.index(plane)])

    def _pass(self, rows: int) -> Pass:
        layout = self.layout
        return Pass(
            tokens=layout.tokens[:rows],
            positions=layout.positions[:rows],
            offsets=layout.offsets[:rows],
            features=self.given_features[:rows],
            layout=layout,
            planes=self._views,
            layouts=self._layouts,
            narrowing=self.narrowing,
            walks=self._walks,
            states=self._states,
        )
