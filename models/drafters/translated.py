"""A step of a draft model that has another tokenizer: its likeliest tokens become guesses at the target's."""

from collections.abc import Callable
from math import exp

import numpy as np

from foredraft.decoding.drafter.planner import Step
from foredraft.decoding.protocol import Guess
from foredraft.models.runner import MAX_DEVICE_LOGPROBS, Batch, Output, RowSampling, Runner, Summarized, run_by_segment
from foredraft.models.sampling import noise
from foredraft.models.sampling.propose import guess_among, without_unknown_tokens
from foredraft.models.sampling.truncation import Candidates
from foredraft.text.translation import Translation

CANDIDATES = MAX_DEVICE_LOGPROBS
# The noise is keyed by the target's ids, so a device only ranks the model's own, and the host samples among them.
_RANKING = RowSampling(key=0, temperature=0, top_k=0, top_p=1, min_p=0, logprobs=CANDIDATES)


def propose_translated(
    runner: Runner,
    translation: Translation,
    step: Step,
    vocab_size: int,
    background: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[list[Guess] | Exception]:
    """As `propose`."""
    # A tokenizer may have tokens that its model has no embedding for, such as Gemma 3's for images.
    segments = [without_unknown_tokens(each.segment, runner.shape.vocab_size) for each in step.expansions]
    samplings = [_RANKING for segment in segments if segment.outputs]
    outputs = run_by_segment(runner, Batch(segments, samplings, background=background, meanwhile=meanwhile))
    results: list[list[Guess] | Exception] = []
    for expansion, rows in zip(step.expansions, outputs, strict=True):
        try:
            candidates = _for_target(_likeliest(rows[0]), translation, vocab_size) if rows else None
            results.append(guess_among(expansion, *candidates, vocab_size) if candidates else [])
        except Exception as error:
            results.append(error)
    return results


def _likeliest(row: Output) -> list[tuple[int, float]]:
    """The model's own tokens and their logits, likeliest first."""
    if isinstance(row, Summarized):
        return row.summary.highest
    assert isinstance(row, np.ndarray)
    return list(zip(*noise.top_tokens(Candidates.of_row(row.astype(np.float64)), None, CANDIDATES), strict=True))


def _for_target(
    likeliest: list[tuple[int, float]], translation: Translation, vocab_size: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The target's tokens and their logits. One that begins several of the model's has the sum of their chances."""
    weights: dict[int, float] = {}
    for own, logit in likeliest:
        token = translation.for_target(own)
        if token is not None and token < vocab_size and (weight := exp(logit - likeliest[0][1])) > 0:
            weights[token] = weights.get(token, 0.0) + weight
    return (np.array([*weights]), np.log([*weights.values()])) if weights else None
