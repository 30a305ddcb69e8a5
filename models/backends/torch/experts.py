"""What `Route` and `Experts` compute."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from foredraft.models.backends.torch.functions import TensorFunction, linear
from foredraft.models.program.operations import Clamp, Routing


class PlacedExpert(NamedTuple):
    """An `Expert` on the device."""

    up: Sequence[torch.Tensor]
    down: torch.Tensor
    up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None


def route(logits: torch.Tensor, routing: Routing) -> torch.Tensor:
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    merits = scores if routing.sigmoid else logits
    if routing.bias is not None:
        merits = merits + routing.bias
    if routing.kept_groups < routing.groups:
        by_group = merits.unflatten(1, (routing.groups, -1))
        dropped = _best_first(by_group.topk(2).values.sum(2))[:, routing.kept_groups :]
        merits = by_group.scatter(1, dropped[..., None].expand(-1, -1, by_group.shape[2]), -torch.inf).flatten(1)
    chosen = _best_first(merits)[:, : routing.top_k].sort().values
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if routing.scales is not None:
        weights = weights * routing.scales[chosen]
    return torch.cat([chosen.float(), weights], 1)


def _best_first(values: torch.Tensor) -> torch.Tensor:
    return values.argsort(dim=1, descending=True, stable=True)


def mix(
    x: torch.Tensor, routes: torch.Tensor, experts: Sequence[PlacedExpert], activate: TensorFunction
) -> torch.Tensor:
    """The weighted sum of each row's experts.

    `activate` leads from an expert's first product to the input of its second.
    """
    chosen, weights = routes.chunk(2, 1)
    mixed = x.new_zeros(len(x), len(experts[0].down))
    for number in chosen.unique().long().tolist():
        expert, (rows, places) = experts[number], torch.where(chosen == number)
        result = linear(activate(linear(x[rows], expert.up, expert.up_bias)), [expert.down], expert.down_bias)
        mixed[rows] += result * weights[rows, places, None]
    return mixed


def activate_clamped(x: torch.Tensor, clamp: Clamp) -> torch.Tensor:
    gate, up = x.chunk(2, 1)
    gate = gate.clamp(max=clamp.limit)
    return gate * torch.sigmoid(clamp.slope * gate) * (up.clamp(-clamp.limit, clamp.limit) + 1)
