"""A step of the draft model: run the expansions, and guess each one's children."""

from dataclasses import replace
from math import exp, inf

import numpy as np

from foredraft.decoding.drafter.planner import Expansion, Step
from foredraft.decoding.protocol import Distribution, Guess
from foredraft.decoding.request import Rejection
from foredraft.models.runner import MAX_LEADERS, Draw, Leaders, Output, Runner, run_pass
from foredraft.models.sampling.sampler import DeadEndError, keep_highest

CHILDREN = MAX_LEADERS  # The target's token is among the drafter's first eight about 19 times in 20.
LEAST_BELIEF = 0.002
ODDS_TOKENS = 64


def propose(runner: Runner, step: Step, vocab_size: int, background: bool = False) -> list[list[Guess]]:
    """`vocab_size` is the target's. The two may pad one tokenizer to different widths."""
    known = runner.shape.vocab_size
    segments = [expansion.segment for expansion in step.expansions]
    if known < vocab_size:
        segments = [replace(s, tokens=[token if token < known else 0 for token in s.tokens]) for s in segments]
    # A device would rank tokens that the target lacks.
    draws = (draw_for(e) if known <= vocab_size else None for e in step.expansions if e.segment.outputs)
    outputs = zip(step.expansions, run_pass(runner, segments, draws, background), strict=True)
    return [guess(expansion, rows[0], vocab_size) if len(rows) else [] for expansion, rows in outputs]


def draw_for(expansion: Expansion) -> Draw | None:
    tree = expansion.tree
    if tree.request.speculation.rule == Rejection() and tree.request.sampling.temperature:
        return None
    return tree.sampler.draw(tree.tokens, [node.token for node in expansion.path])


def guess(expansion: Expansion, row: Output, vocab_size: int) -> list[Guess]:
    tree, distribution = expansion.tree, None
    if isinstance(row, Leaders):
        return _believe(row, tree.request.sampling.temperature, distribution)
    raw = row[:vocab_size] if len(row) >= vocab_size else np.pad(row, (0, vocab_size - len(row)), constant_values=-inf)
    try:
        field = tree.sampler.field(raw, tree.tokens, [node.token for node in expansion.path])
    except DeadEndError:
        return []
    if tree.request.speculation.rule == Rejection() and not field.greedy:
        # Cut before the draw, so that what is sent is the very distribution that was drawn from.
        keep_highest(field.logits, min(ODDS_TOKENS, len(raw)))
        support = np.flatnonzero(field.logits > -inf)
        weights = np.exp(field.logits[support])
        distribution = Distribution(tuple(support.tolist()), tuple((weights / weights.sum()).tolist()))
    return _believe(Leaders(*field.leaders(CHILDREN)), tree.request.sampling.temperature, distribution)


def _believe(leaders: Leaders, temperature: float, distribution: Distribution | None) -> list[Guess]:
    tokens, scores = leaders
    # The target's scores are taken to differ from these by about one more Gumbel variable each. A temperature below
    # one magnifies that difference along with the logits.
    sharpness = min(temperature or 1, 1)
    beliefs = [exp((score - scores[0]) * sharpness) for score in scores]
    total = sum(beliefs)
    others = zip(tokens[1:], beliefs[1:], strict=True)
    runners_up = [Guess(token, belief / total) for token, belief in others if belief > LEAST_BELIEF * total]
    return [Guess(tokens[0], 1 / total, distribution=distribution), *runners_up]
