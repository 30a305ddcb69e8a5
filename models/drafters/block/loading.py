"""From a block drafter's name to a model that is ready to draft."""

from collections.abc import Sequence

from foredraft.models.backends.choice import Backend
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.drafters.block.model import BlockModel
from foredraft.models.drafters.checkpoints import loading_drafter
from foredraft.models.loading import choose_unchecked


def load_block_model(name: str, target: str, backends: Sequence[Backend]) -> BlockModel:
    with loading_drafter(name):
        checkpoint = BlockCheckpoint(name, target)
        program, target_ids, successors = checkpoint.program(), checkpoint.target_ids(), checkpoint.successors()
        checkpoint.refuse_unread()
        model = BlockModel(checkpoint.config, choose_unchecked(name, program, backends), target_ids, successors)
        del checkpoint, program  # They keep the files mapped.
    return model
