"""A head's program as its planner's steps use it: tokens and features go in, and candidates and features come out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from foredraft.decoding.batch import Segment
from foredraft.models.runner import Batch, Runner


class HeadRows(NamedTuple):
    """What a pass says of each output, on the host."""

    tokens: np.ndarray  # int64 [outputs, candidates]: the target's ids.
    logits: np.ndarray  # float32 [outputs, candidates]
    features: np.ndarray  # float32 [outputs, width]


class HeadModel:
    def __init__(self, runner: Runner, width: int, target_ids: np.ndarray | None = None) -> None:
        """`target_ids` has the target's token for each of its logits, if its vocabulary is a smaller one."""
        self.runner, self.width, self._target_ids = runner, width, target_ids

    def run(
        self,
        segments: Sequence[Segment],
        features: np.ndarray,
        background: bool = False,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> HeadRows:
        """Runs a pass.

        `features` has a row for each token of the segments. The last two arguments are those of a `Batch`.
        """
        outputs = self.runner.run(
            Batch(segments, features=features, background=background, meanwhile=meanwhile)
        ).outputs
        if not len(outputs):
            return HeadRows(np.empty((0, 0), np.int64), np.empty((0, 0)), np.empty((0, self.width)))
        rows = np.asarray(outputs)
        logits, columns = np.split(rows[:, : -self.width], 2, axis=1)
        tokens = columns.astype(np.int64)
        return HeadRows(
            tokens if self._target_ids is None else self._target_ids[tokens], logits, rows[:, -self.width :]
        )
