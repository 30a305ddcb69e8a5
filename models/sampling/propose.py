"""A step of the draft model: run the expansions, and guess each one's children."""

from collections.abc import Callable
from dataclasses import replace
from math import exp, inf

import numpy as np

from foredraft.decoding.batch import Segment
from foredraft.decoding.drafter.planner import Expansion, Step
from foredraft.decoding.protocol import Distribution, Guess
from foredraft.models.runner import MAX_TOP_TOKENS, Batch, Output, RowSampling, Runner, TopTokens, run_by_segment
from foredraft.models.sampling.sampler import DeadEndError, rank_candidates
from foredraft.models.sampling.truncation import Candidates, keep_highest

CHILDREN = MAX_TOP_TOKENS  # The target's token is among the drafter's first eight about 19 times in 20.
MIN_CHANCE = 0.002  # That the text will pass through a runner-up. A less likely one is not worth the host's time.
DISTRIBUTION_TOKENS = 64  # Under the rejection rule, a proposal is drawn from only this many tokens.


def propose(
    runner: Runner,
    step: Step,
    vocab_size: int,
    background: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[list[Guess] | Exception]:
    """Run one pass over the step's expansions, and return the guesses of each. One that only reads has none.

    If a request's sampler raises an exception, that stands in for its guesses, and the others' are not lost.
    `vocab_size` is the target's. The two models may pad one tokenizer to different widths.
    """
    own_vocab_size = runner.shape.vocab_size
    segments = [expansion.segment for expansion in step.expansions]
    if own_vocab_size < vocab_size:
        segments = [without_unknown_tokens(segment, own_vocab_size) for segment in segments]
    samplings = (_try_row_sampling(e) for e in step.expansions if e.segment.outputs)
    if own_vocab_size > vocab_size:  # A device must not rank the tokens that the target lacks.
        samplings = (row._replace(vocab_size=vocab_size) if row else None for row in samplings)
    outputs = run_by_segment(runner, Batch(segments, samplings, background=background, meanwhile=meanwhile))
    results: list[list[Guess] | Exception] = []
    for expansion, rows in zip(step.expansions, outputs, strict=True):
        try:
            results.append(guess(expansion, rows[0], vocab_size) if len(rows) else [])
        except Exception as error:
            results.append(error)
    return results


def _try_row_sampling(expansion: Expansion) -> RowSampling | None:
    """As `row_sampling_for`, but None if the sampler raises.

    The runner asks in mid-pass, so the sampler is left to fail again on the host, after the pass.
    """
    try:
        return row_sampling_for(expansion)
    except Exception:
        return None


def row_sampling_for(expansion: Expansion) -> RowSampling | None:
    """How a device is to sample the expansion's output, or None if the host needs the logits."""
    tree = expansion.tree
    if tree.request.needs_distribution:
        return None
    return tree.sampler.row_sampling(tree.tokens, [node.token for node in expansion.path])


def guess(expansion: Expansion, row: Output, vocab_size: int) -> list[Guess]:
    """The guesses at the token after the expansion's path: the proposal, then its runners-up. A dead end has none."""
    tree = expansion.tree
    temperature = tree.request.sampling.temperature
    if isinstance(row, TopTokens):
        return _with_confidences(row, temperature, expansion.chance, distribution=None)

    assert isinstance(row, np.ndarray)  # A drafter asks for no logprobs.
    path = [node.token for node in expansion.path]
    try:
        processed = tree.sampler.process(_resized(row, vocab_size), tree.tokens, path)
    except DeadEndError:
        return []
    distribution = None
    if tree.request.needs_distribution:
        # Cut before the draw, so that what is sent is the very distribution that was drawn from.
        processed = replace(processed, candidates=keep_highest(processed.candidates, DISTRIBUTION_TOKENS))
        distribution = _distribution(processed.candidates)
    return _with_confidences(TopTokens(*processed.top_tokens(CHILDREN)), temperature, expansion.chance, distribution)


def guess_among(expansion: Expansion, tokens: np.ndarray, logits: np.ndarray, vocab_size: int) -> list[Guess]:
    """As `guess`, for a drafter that gives the `logits` of only a few `tokens`."""
    if not np.isfinite(logits).all():
        return []
    tree = expansion.tree
    edited = tree.sampler.edits_logits(tree.tokens, [node.token for node in expansion.path])
    if not edited and (sampling := row_sampling_for(expansion)):
        return guess(expansion, rank_candidates(tokens, logits, sampling), vocab_size)
    row = np.full(vocab_size, -inf, np.float32)
    row[tokens] = logits
    return guess(expansion, row, vocab_size)


def without_unknown_tokens(segment: Segment, vocab_size: int) -> Segment:
    """The segment, with 0 for each token that the drafter has no embedding for. That only worsens its guesses."""
    return replace(segment, tokens=[token if token < vocab_size else 0 for token in segment.tokens])


def _resized(logits: np.ndarray, vocab_size: int) -> np.ndarray:
    """Cut the drafter's logits to the target's vocabulary, or pad them with forbidden tokens."""
    if len(logits) >= vocab_size:
        return logits[:vocab_size]
    return np.pad(logits, (0, vocab_size - len(logits)), constant_values=-inf)


def _distribution(candidates: Candidates) -> Distribution:
    allowed = candidates.logits > -inf
    weights = np.exp(candidates.logits[allowed])
    return Distribution(tuple(candidates.tokens[allowed].tolist()), tuple((weights / weights.sum()).tolist()))


def _with_confidences(
    top: TopTokens, temperature: float, chance: float, distribution: Distribution | None
) -> list[Guess]:
    """Give each of the drafter's top tokens the chance that it is the target's pick: a softmax of their scores.

    That is exact if the target's scores differ from these by one more Gumbel variable each. A temperature below 1
    magnifies the models' difference along with the logits, so the scores are then scaled back. `chance` is that of
    the text's coming to this position.
    """
    tokens, scores = top
    scale = temperature if 0 < temperature < 1 else 1
    weights = [exp((score - scores[0]) * scale) for score in scores]
    total = sum(weights)
    least = MIN_CHANCE / chance * total
    guesses = [Guess(tokens[0], 1 / total, (), distribution)]
    for rank in range(1, len(tokens)):
        if weights[rank] <= least:
            break
        guesses.append(Guess(tokens[rank], weights[rank] / total))
    return guesses
