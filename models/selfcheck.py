"""Quick checks at load, on the very weights and CPU that will serve."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from foredraft.decoding.batch import Segment
from foredraft.models.runner import Runner

# One pass for each of these lengths: every tile height, a page boundary, and a batch mate from the third on.
_CHUNKS = (1, 2, 2, 3, 4, 5, 1)
_LENGTH = sum(_CHUNKS)
TOLERANCE = 0.01  # Of the logits' standard deviation. Rounding stays a hundred times below it.


def _probe(runner: Runner) -> list[int]:
    return [(7919 * (i + 1)) % runner.shape.vocab_size for i in range(_LENGTH)]


def probe_logits(runner: Runner, length: int = _LENGTH) -> np.ndarray:
    runner.reserve(2)
    return runner.forward([Segment(_probe(runner)[:length], 0, [0, 1], length)])


def is_invariant(runner: Runner, whole: np.ndarray) -> bool:
    """Whether the probe, in pieces and beside another sequence, gives the same bits as it did `whole`."""
    runner.reserve(3)
    tokens, start = _probe(runner), 0
    for turn, count in enumerate(_CHUNKS):
        mates = [Segment([0], 0, [0], 1)] if turn >= 2 else []
        logits = runner.forward([*mates, Segment(tokens[start : start + count], start, [2, 1], count)])
        if not np.array_equal(logits[len(mates) :], whole[start : start + count]):
            return False
        start += count
    return True


def agrees_with_transformers(runner: Runner, whole: np.ndarray, model: Any) -> bool:
    with torch.no_grad(), _computing_in_float32(model):
        expected = model(torch.tensor([_probe(runner)]), use_cache=False).logits[0].numpy()
    return bool(np.abs(whole - expected).max() <= TOLERANCE * expected.std())


@contextmanager
def _computing_in_float32(model: Any) -> Iterator[None]:
    """Widen each module's weights only while it runs, so that the model never takes twice its memory."""
    narrow: dict[Any, torch.Tensor] = {}

    def widen(module: Any, _inputs: Any) -> None:
        for parameter in module.parameters(recurse=False):
            narrow[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(module: Any, _inputs: Any, _output: Any) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = narrow.pop(parameter)

    embedding = model.get_input_embeddings()
    if hasattr(embedding, "scalar_embed_scale"):  # Gemma keeps it rounded to the weights' type.
        embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale, dtype=torch.float32)
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore))
        yield
