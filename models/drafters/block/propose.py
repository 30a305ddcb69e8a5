"""A step of the block drafter: read the features that have come, and fill the blocks."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from foredraft.decoding.drafter.block_planner import Block
from foredraft.decoding.drafter.planner import Expansion, Step
from foredraft.decoding.drafter.tree import Path
from foredraft.decoding.protocol import Guess
from foredraft.models.drafters.block.model import BlockModel, Slots
from foredraft.models.sampling.propose import guess_among

PASS_ROWS = 512  # No expansion has more.


def propose_blocks(model: BlockModel, step: Step) -> list[Block | None]:
    for readings in passes([e for e in step.expansions if not e.segment.outputs]):
        model.remember([e.segment for e in readings], np.concatenate([e.features for e in readings]))
    blocks: list[Block] = []
    for expansions in passes([e for e in step.expansions if e.segment.outputs]):
        slots, first = model.draft([e.segment for e in expansions]), 0
        for expansion in expansions:
            blocks.append(partial(_guess_slot, model, expansion, slots, first))
            first += expansion.segment.outputs
    filled = iter(blocks)
    return [next(filled) if expansion.segment.outputs else None for expansion in step.expansions]


def _guess_slot(model: BlockModel, expansion: Expansion, slots: Slots, first: int, path: Path) -> list[Guess]:
    """The guesses after `path`.

    The slot's candidates pass through the request's own sampler, as any drafter's logits do.
    """
    slot, preceding = first + len(path), [expansion.tree.tokens[-1], *(node.token for node in path)]
    tokens, scores = slots.tokens[slot], model.scores(slots, slot, preceding)
    return guess_among(expansion._replace(path=path), tokens, scores, model.config.shape.vocab_size)


def passes(expansions: list[Expansion]) -> Iterator[list[Expansion]]:
    """The expansions in their order, in batches of at most `PASS_ROWS` rows."""
    batch: list[Expansion] = []
    rows = 0
    for expansion in expansions:
        if batch and rows + len(expansion.segment.tokens) > PASS_ROWS:
            yield batch
            batch, rows = [], 0
        batch.append(expansion)
        rows += len(expansion.segment.tokens)
    if batch:
        yield batch
