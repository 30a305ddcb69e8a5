"""Quick checks at load, on the very weights and device that will serve."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import accumulate, chain, cycle
from typing import Any, NamedTuple

import numpy as np
import torch

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.decoding.request import Request, Sampling
from foredraft.models.runner import Leaders, Runner, rank
from foredraft.models.sampling.sampler import Sampler

# One pass for each of these lengths, with a batch mate from the third on. They reach every tile height and a page
# boundary; on a GPU also every graph, every strand of keys and its second tile, and a pass too long for one graph.
_CHUNKS = (1, 2, 2, 3, 4, 5, 1, 6, 7)
_GPU_CHUNKS = (*_CHUNKS, 10, 20, 40, 100, 200, 300, 400)
_LENGTH = sum(_CHUNKS)
TOLERANCE = 0.01  # Of the logits' standard deviation. Rounding in float32 stays a hundred times below it.
_SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(2**64 - 1),
    Sampling(1, 0.7, top_k=20, top_p=0.8),
    Sampling(2, 1.5, top_p=0.6),
    Sampling(3, 3.0, min_p=0.2),
)


class Reference(NamedTuple):
    logits: np.ndarray  # Of the probe, from transformers in float32.
    rounding: np.ndarray | None  # If the kernels keep activations in 16 bits: each row's error when transformers does.


def probe_tokens(vocab_size: int, length: int) -> list[int]:
    return [(7919 * (i + 1)) % vocab_size for i in range(length)]


def probe_logits(runner: Runner, length: int = _LENGTH) -> np.ndarray:
    runner.reserve(pages_for(length))
    return runner.forward([Segment(probe_tokens(runner.shape.vocab_size, length), 0, range(pages_for(length)), length)])


def make_reference(model: Any, device: str, narrow: bool) -> Reference:
    """`narrow` is whether the kernels round their activations to the weights' type."""
    ends = accumulate(_CHUNKS if device == "cpu" else _GPU_CHUNKS)
    length = max(end for end in ends if end <= model.config.max_position_embeddings)
    tokens = torch.tensor([probe_tokens(model.config.vocab_size, length)], device=device)

    def run(dtype: torch.dtype) -> np.ndarray:
        with torch.no_grad(), _computing_in(model, dtype, device):
            return model(tokens, use_cache=False).logits[0].float().cpu().numpy()

    logits = run(torch.float32)
    rounds = narrow and model.dtype != torch.float32
    return Reference(logits, _row_errors(run(model.dtype), logits) if rounds else None)


def agrees(whole: np.ndarray, reference: Reference) -> bool:
    expected, rounding = reference
    if np.abs(whole - expected).max() <= TOLERANCE * expected.std():
        return True
    if rounding is None:
        return False
    errors = _row_errors(whole, expected)  # The worst row is a noisy figure, but one wrong row hardly moves the mean.
    return bool(errors.mean() <= 2 * rounding.mean() and errors.max() <= 4 * rounding.max())


def is_invariant(runner: Runner, whole: np.ndarray) -> bool:
    """Whether the probe, in pieces and beside other sequences, gives the same bits as it did `whole`."""
    tokens, start, same = probe_tokens(runner.shape.vocab_size, len(whole)), 0, True
    pages = list(range(pages_for(len(whole)), 0, -1))
    runner.reserve(len(pages) + 1)
    for turn, count in enumerate(_GPU_CHUNKS):  # It never stops early, because other ranks might not.
        if (end := start + count) > len(whole):
            break
        segments, expected = [Segment(tokens[start:end], start, pages, count)], whole[start:end]
        if turn == 2:  # A branch, which inherits rows of earlier passes and one of this.
            branch = [*pages[: (end - 1) // PAGE_SIZE], 0]
            segments.append(Segment(tokens[end - 1 : end], end - 1, branch, 1, pages[len(branch) - 1]))
            expected = np.vstack([expected, expected[-1]])
        elif turn > 2:
            segments.insert(0, Segment([0], 0, [0], 0))
        same &= np.array_equal(runner.forward(segments), expected)
        start = end
    return same


def ranks_as_the_host_does(runner: Runner) -> bool:
    """For a runner that samples on its device, and has room for the probe."""
    tokens = probe_tokens(runner.shape.vocab_size, 2 * len(_SAMPLINGS))
    segments = [Segment(tokens, 0, [0], len(tokens))]
    texts = [tokens[:end] for end in range(1, len(tokens) + 1)]
    samplers = [Sampler(Request("", tuple(text), 1, s)) for text, s in zip(texts, cycle(_SAMPLINGS))]
    draws = [sampler.draw(text, ()) for sampler, text in zip(samplers, texts, strict=True)]
    rows = zip(samplers, texts, runner.forward(segments), rank(runner, segments, draws), strict=True)
    return all(
        not isinstance(ranked, Leaders)
        or ranked.tokens == sampler.process(raw, text, ()).top_tokens(len(ranked.tokens))[0]
        for sampler, text, raw, ranked in rows
    )


def _row_errors(logits: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(logits - expected).mean(1))


@contextmanager
def _computing_in(model: Any, dtype: torch.dtype, device: str) -> Iterator[None]:
    """Convert and move each module's weights only while it runs, so that the model never takes twice its memory."""
    originals: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    # Fresh memory for each matrix would cost more in page faults than the pass itself. No module has two of a shape.
    room = cache(lambda shape: torch.empty(shape, dtype=dtype, device=device))

    def convert(module: Any, _inputs: Any) -> None:
        originals[module] = [(t, t.data) for t in chain(module.parameters(False), module.buffers(False))]
        for tensor, data in originals[module]:
            kind = dtype if isinstance(tensor, torch.nn.Parameter) else data.dtype
            is_matrix = data.ndim == 2 and kind != data.dtype
            tensor.data = room(data.shape).copy_(data.to(device)) if is_matrix else data.to(device).to(kind)

    def restore(module: Any, *_: Any) -> None:
        for tensor, data in originals.pop(module):
            tensor.data = data

    embedding = model.get_input_embeddings()
    if hasattr(embedding, "scalar_embed_scale"):  # Gemma keeps it rounded to the weights' type.
        embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale, dtype=torch.float32)
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(convert))
            hooks.enter_context(module.register_forward_hook(restore))
        yield
