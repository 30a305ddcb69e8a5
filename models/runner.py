"""What the target and the drafter need from a model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np

from foredraft.decoding.batch import Segment
from foredraft.models.families import Shape


class Runner(Protocol):
    shape: Shape
    kernels: str  # A name for the code that computes the logits.
    page_bytes: int

    def reserve(self, pages: int) -> None:
        """Replace the KV cache by an empty one."""

    def forward(self, segments: Sequence[Segment], background: bool = False) -> np.ndarray:
        """float32 [the outputs of all segments, in order; vocabulary].

        A `background` pass shares its cores with a more urgent one, and should take as few as it can.
        """


MAX_DRAW_TOP_K = 64
MAX_LEADERS = 8


class Draw(NamedTuple):
    """All that the sampler needs to rank one row of logits, where no option edits them first."""

    key: int  # Of the noise.
    temperature: float
    top_k: int  # At most MAX_DRAW_TOP_K.
    top_p: float
    min_p: float


class Leaders(NamedTuple):
    """A position's top tokens, best first: at least one, and at most MAX_LEADERS."""

    tokens: list[int]
    scores: list[float]


Output = Leaders | np.ndarray  # A row as the device ranked it, or else its logits.


class DeviceRunner(Runner, Protocol):
    """A runner that can leave its logits on its device. Either method runs the very pass that `forward` does."""

    on_device: bool  # True. Other runners lack it, or set it to False.

    def rank(self, segments: Sequence[Segment], draws: Iterable[Draw | None]) -> list[Output]:
        """`draws` has an item for each output, and is read while the device works.

        A row comes back as logits if it has no draw, or if rounding could have changed its pick.
        """

    def follow(self, segments: Sequence[Segment]) -> None:
        """Start the pass, and neither wait for it nor fetch anything."""


def on_device(runner: Runner) -> TypeGuard[DeviceRunner]:
    return getattr(runner, "on_device", False)


def rank(
    runner: Runner, segments: Sequence[Segment], draws: Iterable[Draw | None], background: bool = False
) -> Sequence[Output]:
    """Run a pass on any runner. One that cannot rank leaves `draws` unread."""
    return runner.rank(segments, draws) if on_device(runner) else list(runner.forward(segments, background))


def follow(runner: Runner, segments: Sequence[Segment]) -> None:
    """Run a pass on any runner, only for its part in the group's work."""
    if on_device(runner):
        runner.follow(segments)
    else:
        runner.forward(segments)


class Wrapper:
    """A runner that does something around each pass of another, whichever way the pass is asked for."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.shape: Shape = inner.shape
        self.kernels: str = inner.kernels
        self.page_bytes: int = inner.page_bytes
        self.on_device = on_device(inner)

    def __getattr__(self, name: str) -> Any:
        """Whatever else the inner runner offers."""
        return getattr(object.__getattribute__(self, "inner"), name)

    @contextmanager
    def around(self, segments: Sequence[Segment]) -> Iterator[None]:
        yield

    def reserve(self, pages: int) -> None:
        self.inner.reserve(pages)

    def forward(self, segments: Sequence[Segment], background: bool = False) -> np.ndarray:
        with self.around(segments):
            return self.inner.forward(segments, background)

    def rank(self, segments: Sequence[Segment], draws: Iterable[Draw | None]) -> list[Output]:
        with self.around(segments):
            return self.inner.rank(segments, draws)

    def follow(self, segments: Sequence[Segment]) -> None:
        with self.around(segments):
            self.inner.follow(segments)


def flatten(segments: Sequence[Segment]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The token and the position of each row of a packed batch, and the rows whose logits are wanted."""
    tokens: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    for segment in segments:
        tokens += segment.tokens
        positions += range(segment.start, segment.end)
        wanted += range(len(tokens) - segment.outputs, len(tokens))
    return np.array(tokens, np.int64), np.array(positions, np.int64), np.array(wanted, np.int64)


def run_pass(
    runner: Runner, segments: Sequence[Segment], draws: Iterable[Draw | None], background: bool = False
) -> list[Sequence[Output]]:
    """Returns each segment's outputs."""
    outputs = rank(runner, segments, draws, background)
    ends = accumulate(segment.outputs for segment in segments)
    return [outputs[end - segment.outputs : end] for segment, end in zip(segments, ends, strict=True)]
