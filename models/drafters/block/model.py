"""A block drafter as its planner's steps use it: it reads features, fills blocks, and scores their candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foredraft.decoding.batch import Segment
from foredraft.models.drafters.block.successors import Successors
from foredraft.models.families.dflash_config import BlockConfig
from foredraft.models.runner import Batch, Runner, forward


class Slots(NamedTuple):
    """What a pass says of each slot, on the host."""

    tokens: np.ndarray  # int64 [slots, candidates]
    logits: np.ndarray  # float32 [slots, candidates]
    queries: np.ndarray  # float32 [slots, a width that may be 0]: see successors.py


class BlockModel:
    def __init__(
        self, config: BlockConfig, runner: Runner, target_ids: np.ndarray, successors: Successors | None
    ) -> None:
        self.config, self.runner = config, runner
        self._target_ids, self._successors = target_ids, successors

    def reserve(self, pages: int) -> None:
        self.runner.reserve(pages)

    def remember(self, segments: Sequence[Segment], features: np.ndarray) -> None:
        """Stores the keys and values of the segments' positions, from a row of `features` for each."""
        self.runner.run(Batch(segments, features=features))

    def draft(self, blocks: Sequence[Segment]) -> Slots:
        """The outputs of all blocks, in order."""
        count = self.config.candidates
        logits, rows, queries = np.split(forward(self.runner, blocks), [count, 2 * count], axis=1)
        return Slots(self._target_ids[rows.astype(np.int64)], logits, queries)

    def scores(self, slots: Slots, slot: int, preceding: Sequence[int]) -> np.ndarray:
        """The logits of a slot's candidates, after the `preceding` tokens: its block's anchor and the guesses since."""
        if self._successors is None:
            return slots.logits[slot]
        queries = slots.queries[slot + 1 - len(preceding) : slot + 1]
        return slots.logits[slot] + self._successors.bias(slots.tokens[slot], preceding, queries)
