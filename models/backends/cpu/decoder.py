"""A whole forward pass as one kernel, with no Python between the layers."""

from typing import NamedTuple

import numpy as np

from foredraft.models.backends.cpu import rowwise
from foredraft.models.backends.cpu.attention import Attention, Rows, Workspace, attend, store
from foredraft.models.backends.cpu.linear import Linear, project
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.jit import kernel


class Norm(NamedTuple):
    epsilon: np.float32
    weight: np.ndarray  # float32 [layers, hidden size], or [layers, 0] in a model without this norm
    bias: np.ndarray


class Mlp(NamedTuple):
    size: int
    gated: bool
    linear: np.float32  # The activation, as `rowwise.activate` takes it.
    cubic: np.float32
    up: Linear  # If gated, the gate's outputs come first.
    down: Linear


class Decoder(NamedTuple):
    before_attention: Norm
    qkv: Linear
    attention: Attention
    output: Linear
    after_attention: Norm
    before_mlp: Norm
    mlp: Mlp
    after_mlp: Norm
    before_head: Norm
    head: Linear
    logit_cap: np.float32  # 0: none.


class Activations(NamedTuple):
    """Each is float32 [rows, a width padded with zeros]."""

    stream: np.ndarray  # The residual stream; the embeddings at first.
    normed: np.ndarray
    qkv: np.ndarray
    attended: np.ndarray
    raised: np.ndarray
    activated: np.ndarray
    update: np.ndarray  # What the last sublayer adds to the stream.
    levels: np.ndarray


@kernel
def _normalize(row: np.ndarray, norm: Norm, layer: int) -> None:
    if norm.weight.size:
        rowwise.normalize(row, norm.weight[layer], norm.bias[layer], norm.epsilon)


@kernel
def _absorb_update(x: Activations, row: int, norm: Norm, layer: int) -> None:
    _normalize(x.update[row], norm, layer)
    rowwise.add(x.stream[row], x.update[row])


@kernel
def _read_stream(x: Activations, row: int, norm: Norm, layer: int) -> None:
    rowwise.copy(x.normed[row], x.stream[row])
    _normalize(x.normed[row], norm, layer)


@kernel
def forward(
    member: Member,
    model: Decoder,
    first: int,
    end: int,
    rows: Rows,
    wanted: np.ndarray,
    x: Activations,
    workspace: Workspace,
    kv: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Write the keys and values of all rows to `kv`, and the logits of the `wanted` ones to `logits`.

    This call runs the stages from `first` to `end`. Stage 2i is the attention of layer i, stage 2i + 1 is its MLP, and
    the last is the head. Each begins by adding to the stream what the one before it has left in `x.update`.
    """
    count, layers, mlp = len(x.stream), len(model.qkv.panels), model.mlp
    for stage in range(first, min(end, 2 * layers)):
        layer = stage // 2
        if stage % 2 == 0:
            for row in share(member, count):
                if layer:
                    _absorb_update(x, row, model.after_mlp, layer - 1)
                _read_stream(x, row, model.before_attention, layer)
            project(member, model.qkv, layer, x.normed, x.levels, x.qkv)
            store(member, model.attention, layer, rows, x.qkv, kv)
            attend(member, model.attention, layer, rows, x.qkv, kv, workspace, x.attended)
            project(member, model.output, layer, x.attended, x.levels, x.update)
        else:
            for row in share(member, count):
                _absorb_update(x, row, model.after_attention, layer)
                _read_stream(x, row, model.before_mlp, layer)
            project(member, mlp.up, layer, x.normed, x.levels, x.raised)
            for row in share(member, count):
                gate, up = x.raised[row, : mlp.size], x.raised[row, mlp.size : mlp.size * (1 + mlp.gated)]
                rowwise.activate(x.activated[row], gate, up, mlp.linear, mlp.cubic)
            project(member, mlp.down, layer, x.activated, x.levels, x.update)
    if end <= 2 * layers:
        return

    for row in share(member, count):
        _absorb_update(x, row, model.after_mlp, layers - 1)
        _read_stream(x, row, model.before_head, np.int64(0))
    if not len(wanted):
        return
    for output in share(member, len(wanted)):
        rowwise.copy(x.update[output], x.normed[wanted[output]])
    project(member, model.head, np.int64(0), x.update[: len(wanted)], x.levels, logits)
    if model.logit_cap:
        for output in share(member, len(wanted)):
            rowwise.soft_cap(logits[output], model.logit_cap)
