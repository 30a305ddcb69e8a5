"""What the target and the drafter need from a model."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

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


def flatten(segments: Sequence[Segment]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The token and the position of each row of a packed batch, and the rows whose logits are wanted."""
    tokens: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    for segment in segments:
        tokens += segment.tokens
        positions += range(segment.start, segment.start + len(segment.tokens))
        wanted += range(len(tokens) - segment.outputs, len(tokens))
    return np.array(tokens, np.int64), np.array(positions, np.int64), np.array(wanted, np.int64)


def split_outputs(runner: Runner, segments: Sequence[Segment], background: bool = False) -> list[np.ndarray]:
    """Run a pass, and return each segment's logits."""
    logits = runner.forward(segments, background)
    ends = accumulate(segment.outputs for segment in segments)
    return [logits[end - segment.outputs : end] for segment, end in zip(segments, ends, strict=True)]
