"""The line of proposals through a whole block of candidates, in one call.

A slot's noise depends on the proposals before it, so slots cannot be sampled at once. One by one in Python, the dozen
blocks of a step would take longer than the target's pass.
"""

from math import exp, inf, isfinite, log
from typing import Any, NamedTuple

import numpy as np

from foredraft.decoding.request import Request
from foredraft.models.jit import kernel
from foredraft.models.runner import MAX_TOP_TOKENS
from foredraft.models.sampling.noise import Stream, child, fold, select_top, u64


class Line(NamedTuple):
    """What `guess_among` gives for each slot, if every slot before it took its proposal. It ends at a broken slot."""

    tokens: list[list[int]]  # [slots, MAX_TOP_TOKENS], the proposal first.
    beliefs: list[list[float]]  # The same. 0 where a slot has fewer tokens.


def draw_line(tokens: np.ndarray, logits: np.ndarray, request: Request, history: int) -> Line:
    """Draws the proposal of each slot in turn, for a request that edits no logits.

    `history` is the hash of the text before the first slot. `tokens` is int32 [slots, candidates], and `logits` float32
    of that shape, with the highest first in each slot.
    """
    s = request.sampling
    top, beliefs = np.zeros((len(tokens), MAX_TOP_TOKENS), np.int64), np.zeros((len(tokens), MAX_TOP_TOKENS))
    stream = u64(fold(0, (s.seed, request.choice, Stream.PICK)))
    settings = float(s.temperature), s.top_k, float(s.top_p), float(s.min_p)
    slots = _draw_line(tokens, logits, *settings, stream, u64(history), np.empty(tokens.shape[1]), top, beliefs)
    return Line(top[:slots].tolist(), beliefs[:slots].tolist())


def warm_up() -> None:
    """Compile the kernel, or load it, before a request has to wait for that."""
    draw_line(np.zeros((1, 1), np.int32), np.zeros((1, 1), np.float32), Request("", (0,), 1), history=0)


@kernel
def _count_kept(logits: np.ndarray, top_k: int, top_p: float, min_p: float) -> int:
    """How many of these logits, which fall from 0, `truncate` keeps."""
    kept = min(top_k, logits.size) if top_k else logits.size
    if top_p < 1:
        missing = 0.0
        for index in range(kept):
            missing += top_p * exp(logits[index])
        for index in range(kept):
            missing -= exp(logits[index])
            if missing <= 0:
                kept = index + 1
                break
    lowest = log(min_p) if min_p else -inf
    while logits[kept - 1] < lowest:
        kept -= 1
    return kept


@kernel
def _draw_line(
    tokens: np.ndarray,
    logits: np.ndarray,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    stream: Any,
    history: Any,
    scaled: np.ndarray,
    top: np.ndarray,
    beliefs: np.ndarray,
) -> int:
    """Fills `top` and `beliefs`, and returns how many slots it did. `scaled` is room for one slot's logits."""
    sampled = temperature > 0
    for slot in range(len(tokens)):
        for index in range(scaled.size):
            if not isfinite(logits[slot, index]):
                return slot
            scaled[index] = (np.float64(logits[slot, index]) - logits[slot, 0]) / (temperature if sampled else 1.0)
        kept = _count_kept(scaled, top_k, top_p, min_p) if sampled else scaled.size
        own = beliefs[slot]  # It holds the scores first.
        found = select_top(tokens[slot, :kept], scaled[:kept], sampled, child(stream, history), top[slot], own)
        best, total = own[0], 0.0
        for rank in range(found):
            own[rank] = exp((own[rank] - best) * (temperature if 0 < temperature < 1 else 1.0))
            total += own[rank]
        for rank in range(found):
            own[rank] /= total
        history = child(history, u64(top[slot, 0]))
    return len(tokens)
