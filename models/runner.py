"""What the target and the drafter need from a model: a batch goes in, and a result comes out."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from foredraft.decoding.batch import ONE_STATE, Segment, StateSizes
from foredraft.decoding.output import Logprobs

MAX_DEVICE_TOP_K = 64
MAX_DEVICE_LOGPROBS = 32
MAX_TOP_TOKENS = 8


class Shape(NamedTuple):
    vocab_size: int
    context_length: int


class Sliding(NamedTuple):
    """A model's sliding layers, if its runner can give them pages of their own."""

    window: int = 0  # The widest.
    page_bytes: int = 0  # Their part of `Runner.page_bytes`.


NO_SLIDING = Sliding()


class RowEdits(NamedTuple):
    """The steps of docs/sampler.md before the shift, in their order, as tables of little-endian 32-bit words.

    In a *bitmap*, token t is bit t % 32 of word t // 32, and tokens past the end are absent. An *addend* is a token and
    the float32 to add to its logit. No table names a token twice, and an empty one does nothing. Rows of one request
    share the very objects where they can, so that a device takes each once.
    """

    allowed: bytes = b""  # The bitmap of what the grammar allows.
    biases: bytes = b""  # Addends.
    bans: bytes = b""  # Addends of -inf, for the end tokens under `min_tokens`.
    repeated: bytes = b""  # The bitmap of the tokens that `repetition` applies to: the prompt's and the output's.
    path_repeated: bytes = b""  # A list of the path's tokens that it applies to besides.
    penalties: bytes = b""  # Addends, for presence and frequency in the output.
    path_penalties: bytes = b""  # Addends, for what the path adds to those.
    repetition: float = 1.0
    # Above the largest bias, as `repetition` can magnify it, plus the largest penalty. It bounds the rounding in
    # float32. 0 says that tokens are only forbidden, so that nothing rounds.
    magnitude: float = 0.0

    @property
    def tables(self) -> tuple[bytes, ...]:
        return self[:7]


class RowSampling(NamedTuple):
    """All that a device needs to sample one row of logits. One that cannot honour every field returns the logits."""

    key: int  # Of the noise.
    temperature: float
    top_k: int  # At most MAX_DEVICE_TOP_K.
    top_p: float
    min_p: float
    edits: RowEdits | None = None
    logprobs: int | None = None  # Asks for a `RawSummary` with so many alternatives, at most MAX_DEVICE_LOGPROBS.
    vocab_size: int | None = None  # Forbids the tokens from here on, which a drafter has and its target lacks.


class TopTokens(NamedTuple):
    """A position's top tokens, best first: at least one, and at most MAX_TOP_TOKENS.

    The tokens are the host's. A device's scores are estimates, in float32.
    """

    tokens: list[int]
    scores: list[float]


class RawSummary(NamedTuple):
    """What logprobs need to know of a row's raw logits."""

    peak: float
    log_total: float  # Of the exponentials of the logits less the peak.
    pick_logit: float  # That of the first top token, if the device has found any.
    highest: list[tuple[int, float]]  # (token, logit) of the alternatives, likeliest first.


class Summarized(NamedTuple):
    """An output with its summary. That comes even where the pick is left to the host, so logprobs have one source."""

    output: TopTokens | np.ndarray
    summary: RawSummary

    def logprobs(self, token: int) -> Logprobs:
        """The logprobs where `token` is chosen. If the device has sampled the row, that must be its pick."""
        peak, log_total, pick_logit, highest = self.summary
        chosen = pick_logit if isinstance(self.output, TopTokens) else float(self.output[token])
        return Logprobs(chosen - peak - log_total, tuple((each, logit - peak - log_total) for each, logit in highest))


# A row as the device sampled it, or else its float32 logits. It is `Summarized` only if its sampling asked for that.
Output = TopTokens | np.ndarray | Summarized


class Batch(NamedTuple):
    """The work of one pass. None of the options changes a bit of the logits."""

    segments: Sequence[Segment]
    # An item for each output, with None where the logits themselves are needed. A runner that samples on its device
    # reads it while the device works, and any other leaves it unread.
    sampling: Iterable[RowSampling | None] = ()
    # [rows, width], for an `Input`. They come beside the tokens, or in their place if the program has an `ingest`.
    features: np.ndarray | None = None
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
    state_bytes: StateSizes  # Zeros for a model with no recurrent layers.
    sliding: Sliding

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        """Replaces the KV cache, and any recurrent state, by an empty one.

        The sliding layers get `sliding_pages`, and with None as many as the others.
        """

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
        self.state_bytes, self.sliding = inner.state_bytes, inner.sliding

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        self.inner.reserve(pages, states, sliding_pages)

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
