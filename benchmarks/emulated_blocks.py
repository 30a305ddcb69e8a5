"""A replay of D3D, from the traces of a small language model, since no published D3D has been recorded.

A slot ranks the target's token where the traced drafter did at that position, with its scores. So this D3D guesses as
well in its last slot as in its first, and as well as a drafter that has seen all the tokens before.
"""

import numpy as np
from emulation import Pace, Trace
from replay import VOCAB_SIZE, ReplayRunner

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.decoding.drafter.block_planner import BlockShape
from foredraft.models.families.blocks import CANDIDATES
from foredraft.models.families.d3d import BLOCK_ROWS
from foredraft.models.runner import Batch, Result

BLOCK = BlockShape(BLOCK_ROWS, BLOCK_ROWS - 1, mask=0)
_UNTRACED_SCORE = -1e4  # Of the candidates beyond the trace's.


class BlockReplayRunner(ReplayRunner):
    def __init__(self, traces: list[Trace], pace: Pace) -> None:
        super().__init__(traces, pace)
        # For each trace, [positions, a slot's output]. The tokens are relative to the target's.
        self._outputs = [np.array([_slot(*position) for position in trace], np.float32) for trace in traces]

    def run(self, batch: Batch) -> Result:
        slots = sum(segment.outputs for segment in batch.segments)
        return super().run(batch._replace(sampling=[True] * slots))  # The host samples a block, and asks for nothing.

    def _replay(self, segment: Segment) -> np.ndarray:
        known = segment.tokens[: len(segment.tokens) - segment.outputs]
        super()._replay(Segment(known, segment.start, segment.pages, 0, segment.fork))
        anchor = segment.start + len(known) - 1
        number, text = self._cache[segment.pages[anchor // PAGE_SIZE]][anchor % PAGE_SIZE]
        picks = []
        for _ in range(segment.outputs):
            picks.append(text % VOCAB_SIZE)
            text = hash((text, picks[-1]))
        rows = self._outputs[number % len(self._outputs)].take(range(anchor, anchor + len(picks)), 0, mode="wrap")
        rows[:, CANDIDATES:] = (rows[:, CANDIDATES:] + np.array(picks)[:, None]) % VOCAB_SIZE
        return rows


def _slot(rank: int, scores: list[float]) -> list[float]:
    untraced = [_UNTRACED_SCORE] * (CANDIDATES - len(scores))
    return [*scores, *untraced, *(place - rank for place in range(CANDIDATES))]
