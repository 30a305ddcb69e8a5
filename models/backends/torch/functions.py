"""What each operation computes. Rows are float32 [rows, width]; what a matrix product reads has the weights' type."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.program.operations import Attention

TensorFunction = Callable[[torch.Tensor], torch.Tensor]


class Span(NamedTuple):
    """Where one segment lies, in the pass and in the cache."""

    rows: slice
    start: int  # The position of its first row.
    slots: torch.Tensor  # For each position up to its end: page * PAGE_SIZE + the place in that page.
    fork: tuple[int, int] | None  # The page to copy first, and where to.
    causal: bool


def norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, epsilon: float, groups: int = 1
) -> torch.Tensor:
    if groups > 1:
        runs = x.unflatten(1, (groups, -1))
        return F.rms_norm(runs, runs.shape[2:], None, epsilon).flatten(1) * weight
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, epsilon)
    return F.layer_norm(x, weight.shape, weight, bias, epsilon)


def linear(x: torch.Tensor, weights: Sequence[torch.Tensor], bias: torch.Tensor | None) -> torch.Tensor:
    product = torch.cat([F.linear(x.to(weight.dtype), weight) for weight in weights], 1).float()
    return product if bias is None else product + bias


def activation(name: str) -> TensorFunction:
    from transformers.activations import ACT2FN  # It takes seconds to import.

    return ACT2FN[name]


def activate(x: torch.Tensor, function: TensorFunction, gated: bool) -> torch.Tensor:
    if not gated:
        return function(x)
    gate, up = x.chunk(2, 1)
    return function(gate) * up


def soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap)


def rotate(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """RoPE of [heads, rows, head size], by [rows, cosine or sine, pairs]."""
    (cos, sin), pairs = angles.unbind(1), angles.shape[2]
    first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def attention(
    qkv: torch.Tensor, op: Attention, positions: torch.Tensor, spans: Sequence[Span], plane: torch.Tensor
) -> torch.Tensor:
    """What `Attention` computes. `plane` is [key or value, KV heads, slots, head size]."""
    by_head = qkv.unflatten(1, (-1, op.heads.size)).transpose(0, 1)
    kv_heads = 0 if op.shares else op.heads.kv
    queries, keys, values = by_head.split([op.heads.queries, kv_heads, kv_heads])
    if op.norms:
        queries = norm(queries, op.norms.query, None, op.norms.epsilon)
        keys = norm(keys, op.norms.key, None, op.norms.epsilon)
        if op.norms.values:
            values = F.rms_norm(values, [op.heads.size], None, op.norms.epsilon)
    if op.rope is not None:
        queries, keys = rotate(queries, op.rope[positions]), rotate(keys, op.rope[positions])

    if not op.shares:
        _store(torch.stack([keys, values]).to(plane.dtype), spans, plane)
    if not op.heads.queries:
        return qkv[:, :0]
    attended = [_attend(op, queries[:, span.rows], *plane[:, :, span.slots], causal=span.causal) for span in spans]
    return torch.cat(attended, 1).transpose(0, 1).flatten(1).float()


def _store(new: torch.Tensor, spans: Sequence[Span], plane: torch.Tensor) -> None:
    for span in spans:  # In order: a fork inherits what the segments before it have stored.
        if span.fork:
            pages, (source, target) = plane.unflatten(2, (-1, PAGE_SIZE)), span.fork
            pages[:, :, target] = pages[:, :, source]
        plane[:, :, span.slots[span.start :]] = new[:, :, span.rows]


def _attend(
    op: Attention, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *, causal: bool
) -> torch.Tensor:
    """One segment's attention.

    Each tensor is [heads, positions, head size]. The queries are those of the last positions.
    """
    positions = torch.arange(keys.shape[1], device=keys.device)
    behind = positions[keys.shape[1] - queries.shape[1] :, None] - positions
    visible = behind.abs() < (op.window or len(positions))
    if op.causal or causal:
        visible &= behind >= 0
    if op.cap is None and op.sinks is None:  # The same as below, without holding all scores in memory.
        queries, keys, values = queries[None].to(keys.dtype), keys[None], values[None]
        return F.scaled_dot_product_attention(queries, keys, values, visible, scale=op.scale, enable_gqa=True)[0]
    keys, values = (part.float().repeat_interleave(op.heads.queries // op.heads.kv, 0) for part in (keys, values))
    scores = queries @ keys.mT * op.scale
    scores = (soft_cap(scores, op.cap) if op.cap else scores).masked_fill(~visible, -torch.inf)
    if op.sinks is not None:
        scores = torch.cat([scores, op.sinks[:, None, None].expand(-1, len(visible), 1)], 2)
    return scores.softmax(-1)[..., : len(positions)] @ values


def segment_conv(x: torch.Tensor, adjustments: torch.Tensor, base: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """What `SegmentConv` computes. `offsets` is each row's place in its segment."""
    taps, groups = len(base), adjustments.shape[1] // len(base)
    weights = (base.view(taps, groups, -1) + adjustments.view(-1, taps, groups, 1)).flatten(2)  # [rows, taps, width]
    mixed = weights[:, 0] * x
    for back in range(1, taps):
        mixed += torch.where(offsets[:, None] >= back, weights[:, back] * x.roll(back, 0), 0)
    return mixed


def top_k(x: torch.Tensor, count: int) -> torch.Tensor:
    values, columns = x.topk(count)
    return torch.cat([values, columns.float()], 1)
