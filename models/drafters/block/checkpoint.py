"""A block drafter's files, together with the parts of the target that it borrows."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from foredraft.models.drafters.block.successors import Successors, gated_markov, markov, recurrent_markov, selector
from foredraft.models.drafters.checkpoints import read_target_ids
from foredraft.models.families import dflash_config, registry
from foredraft.models.families.blocks import borrowed_tables
from foredraft.models.families.dflash import dflash, dflash_ingest, markov_projection
from foredraft.models.program.builder import Builder
from foredraft.models.program.program import Program
from foredraft.models.program.taps import Taps
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.models.weights.tensors import Weights
from foredraft.text.configs.supported import check_tappable

# What the target reads, and what some trainers store although it is the target's own or not needed to draft.
_SPARE = ("fc", "embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm", "t2d", "d2t", "confidence_head")
_HOST = torch.device("cpu")


class BlockCheckpoint:
    """A block drafter that fits its target. Its weights are served in the type of the target's."""

    def __init__(self, name: str, target: str) -> None:
        own, borrowed = Checkpoint(name), Checkpoint(target)
        check_tappable(target, borrowed.settings)
        self.config = dflash_config.read_config(name, own.settings)
        self._target_config = registry.read_config(borrowed).get_text_config()
        dflash_config.check_fit(name, self.config, self._target_config)
        self._target_weights = Weights(target_tensors := borrowed.tensors())
        self._tensors = own.tensors(target_tensors.dtype)
        self._weights = Weights(self._tensors)

    def taps(self) -> Taps:
        width = self.config.layer.hidden_size
        projection = self._weights.fc.weight.matrix(width, len(self.config.taps) * width)
        return Taps(self.config.taps, projection, self.config.layer.rms_norm_eps)

    def program(self) -> Program:
        config = self.config
        embedding, head = borrowed_tables(self._target_config, self._target_weights)
        if config.has_own_head:
            head = self._weights.lm_head.weight.matrix(config.draft_vocab_size, config.layer.hidden_size)
        drafting, ingesting = (Builder(config.shape, self._tensors.dtype) for _ in range(2))
        dflash(drafting, config, self._weights, embedding, head)
        dflash_ingest(ingesting, config, self._weights)
        return replace(drafting.finish(), ingest=ingesting.finish().operations)

    def target_ids(self) -> np.ndarray:
        """The target's token for each row of the head."""
        return read_target_ids(self._tensors, self.config.draft_vocab_size, self.config.layer.vocab_size)

    def successors(self) -> Successors | None:
        """The host's part of DFlash2's selector, or of DSpark's Markov head."""
        if sizes := self.config.refinements:
            books, shape = self._weights.candidate_selector, (self.config.layer.vocab_size, sizes.selector_rank)
            before, after = (_table(books[f"{side}_codebook"], *shape) for side in ("predecessor", "successor"))
            return Successors(before, after, selector)
        if not (variant := self.config.markov):
            return None
        head = self._weights.markov_head
        before = _table(head.markov_w1, self.config.layer.vocab_size, variant.rank)
        after = torch.zeros_like(before)
        after[self.target_ids()] = _table(head.markov_w2, self.config.draft_vocab_size, variant.rank)
        if not (projection := markov_projection(self.config, self._weights)):
            return Successors(before, after, markov)
        latent = gated_markov if variant.kind == "gated" else recurrent_markov
        return Successors(before, after, partial(latent, projection.of_the_rest.copy_to(_HOST).float()))

    def refuse_unread(self) -> None:
        registry.refuse_unread(self._tensors, spare=_SPARE)


def _table(module: Weights, tokens: int, rank: int) -> torch.Tensor:
    stored = module if module.exists() else module.weight  # The formats differ in this.
    return stored.matrix(tokens, rank).copy_to(_HOST)
