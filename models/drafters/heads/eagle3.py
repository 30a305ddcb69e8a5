"""An EAGLE-3 head's files, together with the tables of the target that it may borrow."""

from collections.abc import Sequence

import numpy as np
import torch

from foredraft.models.backends.choice import Backend, drafter_backends
from foredraft.models.drafters.checkpoints import loading_drafter, read_target_ids
from foredraft.models.drafters.heads.drafter import Head
from foredraft.models.drafters.heads.model import HeadModel
from foredraft.models.drafters.source import DraftSource
from foredraft.models.families import eagle3_config, registry
from foredraft.models.families.blocks import borrowed_tables
from foredraft.models.families.eagle3 import eagle3
from foredraft.models.loading import choose_unchecked
from foredraft.models.program.builder import Builder
from foredraft.models.program.program import Program
from foredraft.models.program.taps import InputNorm, Taps
from foredraft.models.runner import Shape
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.models.weights.matrix import Matrix
from foredraft.models.weights.tensors import Weights
from foredraft.text.configs.supported import check_tappable

# What only training needs, and the map of a vocabulary that is not reduced.
_SPARE = ("verifier_lm_head", "verifier_norm", "t2d", "d2t")


def open_drafter(name: str, target: str, device: str, threads: int) -> DraftSource:
    return Head(load_eagle3(name, target, drafter_backends(device, threads)), device)


def taps(name: str, target: str) -> Taps:
    with loading_drafter(name):
        return Eagle3Checkpoint(name, target).taps()


def load_eagle3(name: str, target: str, backends: Sequence[Backend]) -> HeadModel:
    with loading_drafter(name):
        checkpoint = Eagle3Checkpoint(name, target)
        program, target_ids = checkpoint.program(), checkpoint.target_ids()
        model = HeadModel(choose_unchecked(name, program, backends), checkpoint.config.layer.hidden_size, target_ids)
        del checkpoint, program  # They keep the files mapped.
    return model


class Eagle3Checkpoint:
    """An EAGLE-3 head that fits its target. Its weights are served in their own type."""

    def __init__(self, name: str, target: str) -> None:
        own, self._target = Checkpoint(name), Checkpoint(target)
        check_tappable(target, self._target.settings)
        self._target_config = registry.read_config(self._target).get_text_config()
        self.config = eagle3_config.read_config(name, own.settings, self._target_config)
        self._tensors = own.tensors()
        self._weights = Weights(self._tensors)

    def taps(self) -> Taps:
        config, w = self.config, self._weights
        if config.taps is None:
            return Taps(layers=(-1,))
        count, width, epsilon = len(config.taps), config.target_hidden_size, config.layer.rms_norm_eps
        norm = None
        if config.norm_before_fc:
            norm = InputNorm(w.input_norm.weight.floats(count * width), epsilon, groups=1)
        elif config.fc_norm:
            weight = torch.cat([each.weight.floats(width) for each in w.fc_norm.numbered(count)])
            norm = InputNorm(weight, epsilon, groups=count)
        projection = w.fc.weight.matrix(config.layer.hidden_size, count * width)
        return Taps(config.taps, projection, input_norm=norm, final_norm=False)

    def program(self) -> Program:
        """The head's program, for the target's whole context. A head's config often gives only its training length."""
        target = self._target_config
        builder = Builder(Shape(target.vocab_size, target.max_position_embeddings), self._tensors.dtype)
        eagle3(builder, self.config, self._weights, *self._tables())
        self.taps()  # Its weights run on the target, and must not count as unread.
        registry.refuse_unread(self._tensors, spare=_SPARE)
        return builder.finish()

    def target_ids(self) -> np.ndarray:
        """The target's token for each row of `lm_head`."""
        return read_target_ids(self._tensors, self.config.draft_vocab_size, self.config.layer.vocab_size)

    def _tables(self) -> tuple[Matrix, Matrix]:
        """Its embedding and its head. One that it lacks is the target's, if that has the shape."""
        config, w = self.config, self._weights
        vocab_size, width = config.layer.vocab_size, config.layer.hidden_size
        can_borrow = width == self._target_config.hidden_size
        borrows_embedding = can_borrow and not w.embed_tokens.weight.exists()
        borrows_head = can_borrow and config.draft_vocab_size == vocab_size and not w.lm_head.weight.exists()
        if borrows_embedding or borrows_head:
            embedding, head = borrowed_tables(self._target_config, Weights(self._target.tensors(self._tensors.dtype)))
        return (
            embedding if borrows_embedding else w.embed_tokens.weight.matrix(vocab_size, width),
            head if borrows_head else w.lm_head.weight.matrix(config.draft_vocab_size, width),
        )
