"""What the target and the drafter need from a model: a batch goes in, and a result comes out."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from foredraft.decoding.batch import Segment

MAX_DEVICE_TOP_K = 64
MAX_TOP_TOKENS = 8


class Shape(NamedTuple):
    vocab_size: int
    context_length: int


class RowSampling(NamedTuple):
    """All that a device needs to sample one row of logits, where no option edits them first."""

    key: int  # Of the noise.
    temperature: float
    top_k: int  # At most MAX_DEVICE_TOP_K.
    top_p: float
    min_p: float


class TopTokens(NamedTuple):
    """A position's top tokens, best first: at least one, and at most MAX_TOP_TOKENS."""

    tokens: list[int]
    scores: list[float]


Output = TopTokens | np.ndarray  # A row as the device sampled it, or else its float32 logits.


class Batch(NamedTuple):
    """The work of one pass. None of the options changes a bit of the logits."""

    segments: Sequence[Segment]
    # An item for each output, with None where the logits themselves are needed. A runner that samples on its device
    # reads it while the device works, and any other leaves it unread.
    sampling: Iterable[RowSampling | None] = ()
    features: np.ndarray | None = None  # [rows, width], in place of the tokens: see `Program.ingest`.
    background: bool = False  # The pass shares its cores with a more urgent one, and should take as few as it can.
    discard: bool = False  # Nobody reads the result, so a device need not be waited for.
    # The caller's other work. A runner calls it once, as early as it delays nothing: when its device has begun, or
    # before the pass if the host has to compute that too.
    meanwhile: Callable[[], None] = lambda: None


class Result(NamedTuple):
    outputs: Sequence[Output] | np.ndarray  # Those of all segments, in order. Any row may come back as logits.
    features: np.ndarray | None = None  # float32 [rows, width], if the program was tapped.


class Runner(Protocol):
    shape: Shape
    kernels: str  # A name for the code that computes the logits.
    page_bytes: int

    def reserve(self, pages: int) -> None:
        """Replaces the KV cache by an empty one."""

    def run(self, batch: Batch) -> Result: ...


class BackendRunner(Runner, Protocol):
    """A runner as a back end builds it, with what the check at load needs besides."""

    @property
    def warning(self) -> str | None:
        """Why it runs slower than it should, if it does."""

    def narrow_windows(self, by: int) -> None:
        """From now on, every sliding window has `by` positions fewer than in the program. 0 restores them."""


class Wrapper:
    """A runner that hands everything to another. A subclass adds what goes with each pass."""

    def __init__(self, inner: Runner) -> None:
        self.inner = inner
        self.shape, self.kernels, self.page_bytes = inner.shape, inner.kernels, inner.page_bytes

    def reserve(self, pages: int) -> None:
        self.inner.reserve(pages)

    def run(self, batch: Batch) -> Result:
        return self.inner.run(batch)


def forward(runner: Runner, segments: Sequence[Segment]) -> np.ndarray:
    """Runs a pass, and returns its logits: float32 [the outputs of all segments, vocabulary]."""
    return np.asarray(runner.run(Batch(segments)).outputs)


def run_by_segment(runner: Runner, batch: Batch) -> list[list[Output]]:
    """Runs a pass, and returns each segment's outputs."""
    outputs = list(runner.run(batch).outputs)
    ends = accumulate(segment.outputs for segment in batch.segments)
    return [outputs[end - segment.outputs : end] for segment, end in zip(batch.segments, ends, strict=True)]


class PackedRows(NamedTuple):
    """The rows of all segments of a pass, end to end. Each field is int64."""

    tokens: np.ndarray
    positions: np.ndarray
    offsets: np.ndarray  # Each row's place in its segment.
    wanted: np.ndarray  # The rows that are outputs.

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "PackedRows":
        tokens: list[int] = []
        positions: list[int] = []
        offsets: list[int] = []
        wanted: list[int] = []
        for segment in segments:
            tokens += segment.tokens
            positions += range(segment.start, segment.end)
            offsets += range(len(segment.tokens))
            wanted += range(len(tokens) - segment.outputs, len(tokens))
        return cls(*(np.array(column, np.int64) for column in (tokens, positions, offsets, wanted)))
