"""The Mamba2 layer, which Granite 4 and Nemotron-H share."""

import math

import torch

from foredraft.models.families.fused import project, split
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation, ScanHeads
from foredraft.models.weights.exact import correctly_rounded
from foredraft.models.weights.tensors import Weights


def mamba2(
    b: Builder,
    w: Weights,
    x: Operation,
    heads: ScanHeads,
    *,
    taps: int,
    activation: str,
    epsilon: float,
    bias: bool,
    conv_bias: bool,
    step_limits: tuple[float, float] | None,
) -> Operation:
    """A convolution, a scan, a gate, and then a norm of each group of heads. A group is a key head of `heads`."""
    key_width, value_width = heads.keys * heads.key_size, heads.values * heads.value_size
    channels = [value_width, key_width, key_width]  # x | B | C in the file. A scan reads C | B | x.

    def reordered(by_channel: torch.Tensor) -> torch.Tensor:
        return torch.cat(by_channel.split(channels)[::-1])

    sizes = [value_width, *channels, heads.values]
    gates, values, keys, queries, steps = split(w.in_proj, x.width, sizes, bias=bias, gates=heads.values)
    weight = reordered(w.conv1d.weight.floats(sum(channels), 1, taps)[:, 0])
    offsets = reordered(w.conv1d.bias.floats(sum(channels))) if conv_bias else None
    scanned = b.scan(
        b.conv(project(b, x, queries, keys, values), weight, offsets, activation),
        project(b, x, steps),
        heads,
        delta_rule=False,
        rates=-correctly_rounded(torch.exp, w.A_log.floats(heads.values)),
        step_bias=w.dt_bias.floats(heads.values),
        skip=w.D.floats(heads.values),
        step_limits=(step_limits[0], step_limits[1]) if step_limits else (0.0, math.inf),
    )
    gated = b.gate(scanned, project(b, x, gates), "silu")
    normed = b.normalize(gated, w.norm.weight.floats(value_width).view(heads.keys, -1), epsilon)
    return b.linear(normed, (w.out_proj, x.width), bias=bias)
