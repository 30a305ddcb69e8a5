"""Mixtures of experts: the layouts that their weights come in, and the routing rules that families share."""

import torch

from foredraft.models.families.blocks import Config
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Expert, Operation, Routing
from foredraft.models.weights.tensors import Weights


def mixture(
    b: Builder, w: Weights, x: Operation, count: int, units: int, routing: Routing, activation: str
) -> Operation:
    """`count` gated `experts` of so many `units` each, and the router `gate` that chooses among them."""
    route = b.route(x, w.gate.weight.floats(count, x.width), routing)
    return b.experts(x, route, read_experts(w.experts, count, x.width, units), activation)


def read_experts(w: Weights, count: int, width: int, units: int, gated: bool = True) -> list[Expert]:
    """The experts under `w`. They are stored as one stack for each product, or one by one as small MLPs."""
    if w.down_proj.exists():
        ups = w.gate_up_proj.stack(count, 2 * units, width) if gated else w.up_proj.stack(count, units, width)
        return [Expert((up,), down) for up, down in zip(ups, w.down_proj.stack(count, width, units), strict=True)]
    names = ("gate_proj", "up_proj") if gated else ("up_proj",)
    return [
        Expert(
            tuple(mlp[name].weight.matrix(units, width) for name in names), mlp.down_proj.weight.matrix(width, units)
        )
        for mlp in w.numbered(count)
    ]


def grouped_routing(c: Config, router: Weights) -> Routing:
    """DeepSeek V3's rule: sigmoid scores, with a bias for choosing only, from the best groups of experts."""
    return Routing(
        c.num_experts_per_tok,
        sigmoid=True,
        renormalize=c.norm_topk_prob,
        scales=torch.full([c.n_routed_experts], float(c.routed_scaling_factor)),
        bias=router.e_score_correction_bias.floats(c.n_routed_experts),
        groups=c.n_group,
        kept_groups=c.topk_group,
    )
