"""What `Conv` and `Scan` compute, one row at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from foredraft.decoding.batch import StateUse
from foredraft.models.program.operations import L2_EPSILON, Scan

Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # From a state and one row's entry to the next state.
Read = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]  # See `recur`.


class Walk(NamedTuple):
    """One segment's way through a recurrent operation."""

    rows: slice
    first: int  # How many tokens its source has read.
    use: StateUse


class StatePlane(NamedTuple):
    """One recurrent operation's memory, in float32."""

    slots: torch.Tensor  # [slots, floats]
    log: torch.Tensor  # [entries, floats]


def recur(entries: torch.Tensor, walks: Sequence[Walk], plane: StatePlane, step: Step, read: Read) -> torch.Tensor:
    """Takes every segment's steps. `entries` has what each row would leave in the log.

    `read` gives a row's result from the states before and after its step, and the row's number in the pass.
    """
    results = []
    for rows, first, use in walks:
        plane.log[list(use.log)] = entries[rows.stop - len(use.log) : rows.stop]
        state = plane.slots.new_zeros(plane.slots.shape[1]) if use.source is None else plane.slots[use.source].clone()
        if use.target is not None and use.saved_length == first:
            plane.slots[use.target] = state
        for taken, entry in enumerate([*plane.log[list(use.replay)], *entries[rows]]):
            before, state = state, step(state, entry)
            if use.target is not None and use.saved_length == first + taken + 1:
                plane.slots[use.target] = state
            if taken >= len(use.replay):
                results.append(read(before, state, rows.start + taken - len(use.replay)))
    return torch.stack(results)


def conv(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, walks: Sequence[Walk], plane: StatePlane
) -> torch.Tensor:
    """What `Conv` computes, without the activation."""

    def step(state: torch.Tensor, entry: torch.Tensor) -> torch.Tensor:
        return torch.cat([state, entry])[len(entry) :]

    def read(before: torch.Tensor, _after: torch.Tensor, row: int) -> torch.Tensor:
        return (torch.cat([before, x[row]]).view_as(weight) * weight).sum(0)

    mixed = recur(x, walks, plane, step, read)
    return mixed if bias is None else mixed + bias


def scan(qkv: torch.Tensor, raw: torch.Tensor, op: Scan, walks: Sequence[Walk], plane: StatePlane) -> torch.Tensor:
    heads, key_width = op.heads, op.heads.keys * op.heads.key_size
    sharing = heads.values // heads.keys
    queries, keys, values = qkv.split([key_width, key_width, op.width], 1)
    queries, keys = queries.unflatten(1, (heads.keys, -1)), keys.unflatten(1, (heads.keys, -1))
    if op.delta_rule:
        queries, keys = _unit(queries) / heads.key_size**0.5, _unit(keys)
    time_steps = F.softplus(raw[:, : heads.values] + op.step_bias).clamp(*op.step_limits)
    strengths = raw[:, heads.values :].sigmoid() if op.delta_rule else time_steps
    entries = torch.cat([keys.flatten(1), values, (op.rates * time_steps).exp(), strengths], 1)

    def step(state: torch.Tensor, entry: torch.Tensor) -> torch.Tensor:
        key, value, decay, strength = entry.split([key_width, op.width, heads.values, heads.values])
        key = key.view(heads.keys, -1, 1).repeat_interleave(sharing, 0)  # [value heads, key size, 1]
        value = value.view(heads.values, 1, -1)
        state = state.view(heads.values, heads.key_size, -1) * decay[:, None, None]
        update = strength[:, None, None] * (value - key.mT @ state if op.delta_rule else value)
        return (state + key * update).flatten()

    def read(_before: torch.Tensor, state: torch.Tensor, row: int) -> torch.Tensor:
        query = queries[row, :, None].repeat_interleave(sharing, 0)
        return (query @ state.view(heads.values, heads.key_size, -1)).flatten()

    results = recur(entries, walks, plane, step, read)
    return results if op.skip is None else results + op.skip.repeat_interleave(heads.value_size) * values


def _unit(vectors: torch.Tensor) -> torch.Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + L2_EPSILON)
