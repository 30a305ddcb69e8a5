"""From a block drafter's name to a model that is ready to draft."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.backends.choice import Backend
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.drafters.block.model import BlockModel
from foredraft.models.loading import choose_unchecked, loading

_TIMED_BLOCKS, _TIMED_FEATURES = 4, 64


def load_block_model(name: str, target: str, backends: Sequence[Backend]) -> BlockModel:
    with loading(name, 1):  # torch's threads would spin between its small operations, against those of the kernels.
        checkpoint = BlockCheckpoint(name, target)
        program, target_ids, successors = checkpoint.program(), checkpoint.target_ids(), checkpoint.successors()
        checkpoint.refuse_unread()
        model = BlockModel(checkpoint.config, choose_unchecked(name, program, backends), target_ids, successors)
        del checkpoint, program  # They keep the files mapped.
    return model


def time_blocks(model: BlockModel) -> DrafterCosts:
    """What drafting a block and reading features cost. Empties the KV cache."""
    shape, width = model.config.block, model.config.layer.hidden_size
    pages = range(pages_for(max(shape.rows, _TIMED_FEATURES)))
    model.reserve(len(pages))
    block = Segment([shape.mask] * shape.rows, 0, pages, shape.slots)

    def work(features: int, blocks: int) -> None:
        model.remember([Segment([0] * features, 0, pages, 0)], np.ones((features, width), np.float16))
        model.draft([block] * blocks)  # Which also waits for a GPU.

    one, many = fastest(lambda: work(1, 1)), fastest(lambda: work(1, _TIMED_BLOCKS))
    row = max(many - one, 0) / (_TIMED_BLOCKS - 1)
    read = max(fastest(lambda: work(_TIMED_FEATURES, 1)) - one, 0) / _TIMED_FEATURES
    return DrafterCosts(max(one - row, 0), row, read)


def fastest(work: Callable[[], object]) -> float:
    samples = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return min(samples)
