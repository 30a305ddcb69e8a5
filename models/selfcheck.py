"""Quick checks at load, on the very weights and device that will serve."""

from itertools import accumulate, cycle

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.decoding.request import Request, Sampling
from foredraft.models.runner import Batch, Runner, Shape, TopTokens, forward
from foredraft.models.sampling.sampler import Sampler

# One pass for each of these lengths, with a batch mate from the third on. They reach every tile height and a page
# boundary; on a GPU also every graph, every split of keys and its second tile, and a pass too long for one graph.
_CPU_CHUNKS = (1, 2, 2, 3, 4, 5, 1, 6, 7)
_CHUNKS = (*_CPU_CHUNKS, 10, 20, 40, 100, 200, 300, 400)
_LENGTH = sum(_CPU_CHUNKS)
# How many of the probe's rows lie past a sliding window. That is over a page, so that some row skips a whole one.
_ROWS_PAST_WINDOW = 22
_SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(2**64 - 1),
    Sampling(1, 0.7, top_k=20, top_p=0.8),
    Sampling(2, 1.5, top_p=0.6),
    Sampling(3, 3.0, min_p=0.2),
)


def probe_tokens(vocab_size: int, length: int) -> list[int]:
    return [(7919 * (i + 1)) % vocab_size for i in range(length)]


def probe_logits(runner: Runner, length: int = _LENGTH) -> np.ndarray:
    runner.reserve(pages_for(length))
    return forward(
        runner, [Segment(probe_tokens(runner.shape.vocab_size, length), 0, range(pages_for(length)), length)]
    )


def probe_length(shape: Shape, device: str) -> int:
    """How many tokens the checks of a target run."""
    ends = accumulate(_CPU_CHUNKS if device == "cpu" else _CHUNKS)
    return max(end for end in ends if end <= shape.context_length)


def window_narrowing(window: int | None, shape: Shape, device: str) -> int:
    """How many positions to take off a model's sliding window, so that the probe reaches past it."""
    if not window or window >= shape.context_length:  # No request reaches past it either.
        return 0
    return window - min(window, max(probe_length(shape, device) - _ROWS_PAST_WINDOW, 1))


def is_invariant(runner: Runner, whole: np.ndarray) -> bool:
    """Whether the probe, in pieces and beside other sequences, gives the same bits as it did `whole`."""
    tokens, start, same = probe_tokens(runner.shape.vocab_size, len(whole)), 0, True
    pages = list(range(pages_for(len(whole)), 0, -1))
    runner.reserve(len(pages) + 1)
    for turn, count in enumerate(_CHUNKS):  # It never stops early, because other ranks might not.
        if (end := start + count) > len(whole):
            break
        segments, expected = [Segment(tokens[start:end], start, pages, count)], whole[start:end]
        if turn == 2:  # A branch, which inherits rows of earlier passes and one of this.
            branch = [*pages[: (end - 1) // PAGE_SIZE], 0]
            segments.append(Segment(tokens[end - 1 : end], end - 1, branch, 1, pages[len(branch) - 1]))
            expected = np.vstack([expected, expected[-1]])
        elif turn > 2:
            segments.insert(0, Segment([0], 0, [0], 0))
        same &= np.array_equal(forward(runner, segments), expected)
        start = end
    return same


def samples_alike(runner: Runner) -> bool:
    """Whether the device's top tokens are the host's. The runner must have room for the probe."""
    tokens = probe_tokens(runner.shape.vocab_size, 2 * len(_SAMPLINGS))
    segments = [Segment(tokens, 0, [0], len(tokens))]
    texts = [tokens[:end] for end in range(1, len(tokens) + 1)]
    samplers = [Sampler(Request("", tuple(text), 1, s)) for text, s in zip(texts, cycle(_SAMPLINGS))]
    samplings = [sampler.row_sampling(text, ()) for sampler, text in zip(samplers, texts, strict=True)]
    rows = zip(samplers, texts, forward(runner, segments), runner.run(Batch(segments, samplings)).outputs, strict=True)
    return all(
        not isinstance(ranked, TopTokens)
        or ranked.tokens == sampler.process(raw, text, ()).top_tokens(len(ranked.tokens))[0]
        for sampler, text, raw, ranked in rows
    )
