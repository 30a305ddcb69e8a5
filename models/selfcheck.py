"""Quick checks at load, on the very weights and device that will serve."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE, Segment, StateSizes, StateUse, pages_for, whole_text
from foredraft.decoding.request import Request, Sampling
from foredraft.models.runner import Batch, Output, RowSampling, Runner, Shape, Summarized, TopTokens, forward
from foredraft.models.sampling.sampler import Sampler, logprobs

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
_ALTERNATIVES = 5
# Far above the rounding in a device's scores and logprobs, and far below the effect of any edit here.
_SCORE_TOLERANCE, _LOGPROB_TOLERANCE = 1e-2, 1e-4


def probe_tokens(vocab_size: int, length: int) -> list[int]:
    return [(7919 * (i + 1)) % vocab_size for i in range(length)]


def probe_logits(runner: Runner, length: int = _LENGTH) -> np.ndarray:
    runner.reserve(pages_for(length))
    return forward(runner, [whole_text(probe_tokens(runner.shape.vocab_size, length), length)])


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
    """Whether the probe, in pieces and beside other sequences, gives the same bits as it did `whole`.

    Every other short piece leaves the recurrent state as it was, and the next one replays its rows from the log.
    """
    tokens, start, same = probe_tokens(runner.shape.vocab_size, len(whole)), 0, True
    pages, branch_entry = list(range(pages_for(len(whole)), 0, -1)), max(_CPU_CHUNKS)
    runner.reserve(len(pages) + 1, StateSizes(slots=2, entries=branch_entry + 1))
    log = range(0)
    for turn, count in enumerate(_CHUNKS):  # It never stops early, because other ranks might not.
        if (end := start + count) > len(whole):
            break
        replay, log = log, range(count if turn % 2 == 0 and count <= branch_entry else 0)
        state = StateUse(1 if start else None, replay, 1, end - len(log), log)
        segments, expected = [Segment(tokens[start:end], start, pages, count, state=state)], whole[start:end]
        if turn == 2:  # A branch, which inherits rows of earlier passes and one of this.
            branch, state = [*pages[: (end - 1) // PAGE_SIZE], 0], StateUse(1, log[:-1], log=[branch_entry])
            segments.append(Segment(tokens[end - 1 : end], end - 1, branch, 1, pages[len(branch) - 1], state))
            expected = np.vstack([expected, expected[-1]])
        elif turn > 2:
            segments.insert(0, whole_text([0], 0))
        same &= np.array_equal(forward(runner, segments), expected)
        start = end
    return same


def samples_alike(runner: Runner) -> bool:
    """Whether the device's top tokens and logprobs are the host's. The runner must have room for the probe."""
    tokens = probe_tokens(runner.shape.vocab_size, len(_SAMPLINGS))
    segments = [whole_text(tokens, len(tokens))]
    logits, alike = forward(runner, segments), True
    for make_row in (_plain_row, _edited_row):  # A pass with no edits takes another graph.
        rows = list(map(make_row, logits, _SAMPLINGS))
        outputs = runner.run(Batch(segments, [row.sampling() for row in rows])).outputs
        alike &= all(row.agrees_with(output) for row, output in zip(rows, outputs, strict=True))
    return alike


class _Row(NamedTuple):
    """A position for both samplers. Its text is made up: the logits need not have come from it."""

    raw: np.ndarray
    sampler: Sampler
    text: Sequence[int]
    path: Sequence[int] = ()
    alternatives: int | None = None

    def sampling(self) -> RowSampling | None:
        row = self.sampler.row_sampling(self.text, self.path)
        return row._replace(logprobs=self.alternatives) if row else None

    def agrees_with(self, output: Output) -> bool:
        """Whether the device's output is the host's. A device may leave any row to the host."""
        top = output.output if isinstance(output, Summarized) else output
        if not isinstance(top, TopTokens):
            return True
        tokens, scores = self.sampler.process(self.raw, self.text, self.path).top_tokens(len(top.tokens))
        if top.tokens != tokens or not np.allclose(top.scores, scores, atol=_SCORE_TOLERANCE):
            return False
        if not isinstance(output, Summarized):
            return self.alternatives is None
        found, expected = output.logprobs(tokens[0]), logprobs(self.raw, tokens[0], self.alternatives or 0)
        ours, theirs = ([each.chosen, *np.ravel(each.top)] for each in (found, expected))  # Ids and logprobs alike.
        return len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=0, atol=_LOGPROB_TOLERANCE)


class _Mask(NamedTuple):
    """Stands in for a grammar that allows the same tokens everywhere."""

    tokens: np.ndarray
    error: str | None = None

    def advance(self, token: int) -> None:
        pass

    def allowed(self, path: Sequence[int]) -> np.ndarray:
        return self.tokens


def _plain_row(raw: np.ndarray, sampling: Sampling) -> _Row:
    return _Row(raw, Sampler(Request("", (0,), 1, sampling)), (0,))


def _edited_row(raw: np.ndarray, sampling: Sampling) -> _Row:
    """A row with logprobs and every edit. The edits fall on its likeliest tokens, where they show."""
    masked, banned, prompted, written, drafted, biased = np.resize(np.argsort(-raw), 6).tolist()
    sampling = replace(
        sampling, repetition_penalty=1.05, presence_penalty=0.2, frequency_penalty=-0.3, logit_bias=((biased, 1.5),)
    )
    request = Request("", (prompted,), 9, sampling, end_tokens=frozenset({banned}), min_tokens=9)
    sampler = Sampler(request, _Mask(np.arange(len(raw)) != masked))
    return _Row(raw, sampler, (prompted, written), (written, drafted), _ALTERNATIVES)
