"""Chooses one row's experts, and weighs them."""

from typing import NamedTuple

import numpy as np

from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.activations import sigmoid
from foredraft.models.backends.cpu.records import Floats, floats
from foredraft.models.backends.cpu.rowwise import f32
from foredraft.models.jit import kernel

# Marks among the merits, each below the one before. So any logits at all, NaN too, give `top_k` different experts.
_LEAST, _IN_DROPPED_GROUP, _CHOSEN = f32(-1e38), f32(-2e38), f32(-np.inf)


class PackedRouting(NamedTuple):
    """A `Routing` as a record."""

    top_k: int = 0
    sigmoid: bool = False
    renormalize: bool = False
    scales: Floats = Floats()
    bias: Floats = Floats()
    groups: int = 1
    kept_groups: int = 1


@kernel
def route(r: PackedRouting, out: np.ndarray, logits: np.ndarray, merits: np.ndarray) -> None:
    """out = [the experts, in rising order | their weights]. `merits` is room for a number for each expert."""
    for expert in range(logits.size):
        merits[expert] = sigmoid(logits[expert]) if r.sigmoid else logits[expert]
    rowwise.add(merits, floats(r.bias))
    for expert in range(logits.size):
        merits[expert] = merits[expert] if merits[expert] > _LEAST else _LEAST
    for _ in range(r.groups - r.kept_groups):
        _drop_worst_group(merits, logits.size // r.groups)
    for _ in range(r.top_k):
        best, expert = rowwise.largest(merits), 0
        while merits[expert] != best:
            expert += 1
        merits[expert] = _CHOSEN

    peak, place, denominator = rowwise.largest(logits), 0, f32(0)
    for expert in range(logits.size):
        is_chosen = merits[expert] == _CHOSEN
        if is_chosen or not r.renormalize:
            score = sigmoid(logits[expert]) if r.sigmoid else rowwise.exp(logits[expert] - peak)
            denominator += score
            if is_chosen:
                out[place], out[r.top_k + place] = expert, score
                place += 1
    for place in range(r.top_k):
        if r.renormalize or not r.sigmoid:
            out[r.top_k + place] /= denominator + f32(1e-20)
        if r.scales.length:
            out[r.top_k + place] *= floats(r.scales)[int(out[place])]


@kernel
def _drop_worst_group(merits: np.ndarray, size: int) -> None:
    """Marks the experts of the worst group that is left. Of two that are worth the same, the later one goes."""
    worst, least_worth = 0, f32(np.inf)
    for start in range(0, merits.size, size):
        first = second = _LEAST
        for merit in merits[start : start + size]:
            first, second = max(first, merit), max(second, min(first, merit))
        if merits[start] != _IN_DROPPED_GROUP and first + second <= least_worth:
            worst, least_worth = start, first + second
    merits[worst : worst + size] = _IN_DROPPED_GROUP
