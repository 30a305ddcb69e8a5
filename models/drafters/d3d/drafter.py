"""D3D, as the drafter's loop sees it."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.drafter.ahead_planner import AheadPlanner
from foredraft.decoding.drafter.block_planner import BlockShape
from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.errors import StartupError
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.backends.choice import Backend, drafter_backends
from foredraft.models.drafters.checkpoints import loading_drafter
from foredraft.models.drafters.costs import TIMED_TOKENS, time_steps
from foredraft.models.drafters.d3d.propose import propose_ahead
from foredraft.models.drafters.source import DraftSource, Setting, reserve_cache
from foredraft.models.families.d3d import d3d, read_config
from foredraft.models.families.registry import refuse_unread
from foredraft.models.loading import choose_unchecked
from foredraft.models.program.builder import Builder
from foredraft.models.runner import Runner, Shape, forward
from foredraft.models.sampling.lines import warm_up
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.models.weights.tensors import Weights
from foredraft.text.tokenizer import Tokenizer

_TIMED_BLOCKS = 4

logger = logging.getLogger(__name__)


def open_drafter(name: str, target: str, device: str, threads: int) -> DraftSource:
    # The published weights are float32, and their makers decode in bfloat16. A CPU rounds them to 8 bits anyway.
    runner, block = load_d3d(name, drafter_backends(device, threads), None if device == "cpu" else torch.bfloat16)
    _check_tokens(name, target, block.mask)
    return D3d(runner, block, device)


def load_d3d(name: str, backends: Sequence[Backend], dtype: torch.dtype | None = None) -> tuple[Runner, BlockShape]:
    with loading_drafter(name):
        checkpoint = Checkpoint(name)
        config, tensors = read_config(name, checkpoint.settings), checkpoint.tensors(dtype)
        builder = Builder(Shape(config.layer.vocab_size, config.layer.max_position_embeddings), tensors.dtype)
        d3d(builder, config, Weights(tensors))
        refuse_unread(tensors)
        runner = choose_unchecked(name, builder.finish(), backends)
        del checkpoint, tensors, builder  # They keep the files mapped.
    return runner, config.block


class D3d:
    def __init__(self, runner: Runner, block: BlockShape, device: str) -> None:
        self._runner, self._block, self._device = runner, block, device
        self.page_bytes = runner.page_bytes

    def start(self, setting: Setting) -> Planner:
        runner, self._vocab_size = self._runner, setting.vocab_size
        costs = self._time_steps()
        warm_up()
        pool, context_length = reserve_cache(runner, self._device, setting), runner.shape.context_length
        return AheadPlanner(pool, costs, self._block, context_length, setting.make_sampler, setting.incarnation)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        return propose_ahead(self._runner, step, self._vocab_size, background, meanwhile)

    def _time_steps(self) -> DrafterCosts:
        """What a block and a token of a prompt cost. Empties the KV cache."""
        runner, shape = self._runner, self._block
        tokens = min(TIMED_TOKENS, runner.shape.context_length)
        pages = range(pages_for(max(shape.rows, tokens)))
        runner.reserve(len(pages))
        block = Segment([shape.mask] * shape.rows, 0, pages, shape.slots)
        text = Segment([0] * tokens, 0, pages, 0, causal=True)

        def draft(blocks: int) -> None:
            forward(runner, [block] * blocks)

        return time_steps(draft, _TIMED_BLOCKS, lambda: forward(runner, [text, block]), tokens)


def _check_tokens(name: str, target: str, mask: int) -> None:
    """Refuses a drafter whose tokenizer is not the target's, the mask aside."""
    try:
        theirs, own = Tokenizer.load(target), Tokenizer.load(name)
    except StartupError as error:  # The target's folder may be on another node only, and its own may have none.
        logger.warning("the drafter takes its tokenizer to be the target's, since %s", error)
        return
    for token in range(min(theirs.size, own.size)):
        if token != mask and theirs.token_bytes(token) != own.token_bytes(token):
            raise StartupError(f"the D3D drafter {name} does not fit the target: their tokenizers differ at {token}")
