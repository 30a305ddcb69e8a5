"""DFlash, DFlash2 and DSpark: drafters that fill a whole block of mask tokens in one pass.

Their layers are Qwen3's, but for what they attend to. The text before the block never passes through them: each layer
takes its keys and values there straight from the target's features.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from foredraft.models.families.blocks import gated_mlp, head_norms, self_attention
from foredraft.models.families.dflash_config import BlockConfig
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Heads, Operation
from foredraft.models.weights.matrix import Matrix
from foredraft.models.weights.tensors import Weights


def dflash(b: Builder, config: BlockConfig, w: Weights, embedding: Matrix, head: Matrix) -> None:
    """Drafts blocks. The output of a slot is [its candidates' logits | their rows of `head` | its query, if any]."""
    c, rope = config.layer, rope_table(b, config.layer)
    x = b.scale(b.embed(embedding), config.embedding_scale)
    for index, layer in enumerate(w.layers.numbered(c.num_hidden_layers)):
        attention = partial(self_attention, b, c, layer.self_attn, bias=config.attention_bias, rope=rope)
        norms, window, causal = head_norms(c, layer.self_attn), config.windows[index], config.causal[index]
        attention = partial(attention, norms=norms, window=window, causal=causal)
        normed = b.rms_norm(x, layer.input_layernorm, c.rms_norm_eps)
        x = b.add(x, _convolved(b, config, layer.attention_conv, attention, normed))
        mlp = partial(gated_mlp, b, c, layer.mlp, activation=c.hidden_act)
        normed = b.rms_norm(x, layer.post_attention_layernorm, c.rms_norm_eps)
        x = b.add(x, _convolved(b, config, layer.mlp_conv, mlp, normed))
    hidden = b.wanted(b.rms_norm(x, w.norm, c.rms_norm_eps))
    logits = b.soft_cap(b.scale(b.multiply(hidden, head), config.logit_scale), config.logit_cap)
    candidates = b.top_k(logits, config.candidates)
    if sizes := config.refinements:
        b.concat(candidates, b.linear(hidden, (w.candidate_selector.hidden_projection, sizes.selector_rank)))
    elif projection := markov_projection(config, w):
        b.concat(candidates, b.multiply(hidden, projection.of_the_slot, bias=projection.bias))


class MarkovProjection(NamedTuple):
    """The projection in a DSpark head, cut by what its columns read."""

    of_the_slot: Matrix  # Its hidden state, which the pass has.
    of_the_rest: Matrix  # The token before it and any state, which only the host has.
    bias: torch.Tensor


def markov_projection(config: BlockConfig, w: Weights) -> MarkovProjection | None:
    if not config.markov or config.markov.kind == "vanilla":
        return None
    width, rank = config.layer.hidden_size, config.markov.rank
    if config.markov.kind == "gated":  # It reads [slot | token].
        module, outputs, slot, rest = w.markov_head.gate_proj, rank, range(width), range(width, width + rank)
    else:  # It reads [state | token | slot].
        module, outputs = w.markov_head.joint_proj, 3 * rank
        slot, rest = range(2 * rank, 2 * rank + width), range(2 * rank)
    whole = module.weight.matrix(outputs, len(slot) + len(rest))
    return MarkovProjection(whole.columns(slot), whole.columns(rest), module.bias.floats(outputs))


def dflash_ingest(b: Builder, config: BlockConfig, w: Weights) -> None:
    """Stores the keys and values of the text so far, from features that the target has normed but not weighted."""
    c, rope, heads = config.layer, rope_table(b, config.layer), Heads.of(config.layer)._replace(queries=0)
    features = b.scale(b.input(c.hidden_size), w.hidden_norm.weight.floats(c.hidden_size))
    for layer in w.layers.numbered(c.num_hidden_layers):
        attention, width = layer.self_attn, heads.kv * heads.size
        kv = b.linear(features, (attention.k_proj, width), (attention.v_proj, width), bias=config.attention_bias)
        b.attention(kv, heads, rope=rope, norms=head_norms(c, attention))


def _convolved(
    b: Builder, config: BlockConfig, w: Weights, sublayer: Callable[[Operation], Operation], x: Operation
) -> Operation:
    """DFlash2 mixes each row with the few before it in its block, on the way into a sublayer and on the way out."""
    if not (sizes := config.refinements):
        return sublayer(x)
    inward, outward = w.base_kernel.floats(2, sizes.conv_kernel_size, x.width)
    each_way = sizes.conv_kernel_size * (x.width // sizes.conv_group_size)
    adjustments = b.linear(x, (w.kernel_projection, 2 * each_way))
    result = sublayer(b.segment_conv(x, b.slice(adjustments, 0, each_way), inward))
    return b.segment_conv(result, b.slice(adjustments, each_way, each_way), outward)
