"""LFM2: a short gated convolution in most layers, and attention in the others."""

import math

import torch

from foredraft.models.families.blocks import Config, Sublayer, embedding_and_head
from foredraft.models.families.experts import mixture
from foredraft.models.families.fused import project, split
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import HeadNorms, Heads, Operation, Routing
from foredraft.models.weights.tensors import Weights


def lfm2(b: Builder, c: Config, w: Weights) -> None:
    units = c.intermediate_size
    if c.block_auto_adjust_ff_dim:
        units = 2 * units // 3
        if c.block_ffn_dim_multiplier is not None:
            units = math.ceil(int(c.block_ffn_dim_multiplier * units) / c.block_multiple_of) * c.block_multiple_of
    _decoder(b, c, w, lambda _layer, mlp, x: _mlp(b, mlp, x, units))


def lfm2_moe(b: Builder, c: Config, w: Weights) -> None:
    scales = torch.full([c.num_experts], float(c.routed_scaling_factor))

    def feed_forward(layer: int, mlp: Weights, x: Operation) -> Operation:
        if layer < c.num_dense_layers:
            return _mlp(b, mlp, x, c.intermediate_size)
        bias = mlp.expert_bias.floats(c.num_experts) if c.use_expert_bias else None
        routing = Routing(c.num_experts_per_tok, sigmoid=True, renormalize=c.norm_topk_prob, scales=scales, bias=bias)
        return mixture(b, mlp, x, c.num_experts, c.moe_intermediate_size, routing, "silu")

    _decoder(b, c, w, feed_forward)


def _decoder(b: Builder, c: Config, w: Weights, feed_forward: Sublayer) -> None:
    embedding, head = embedding_and_head(c, w.embed_tokens, w.lm_head)
    rope = rope_table(b, c)
    x = b.embed(embedding)
    for index, layer in enumerate(w.layers.numbered(c.num_hidden_layers)):
        normed = b.rms_norm(x, layer.operator_norm, c.norm_eps)
        if c.layer_types[index] == "conv":
            x = b.add(x, _short_conv(b, c, layer.conv, normed))
        else:
            x = b.add(x, _attention(b, c, layer.self_attn, normed, rope))
        x = b.add(x, feed_forward(index, layer.feed_forward, b.rms_norm(x, layer.ffn_norm, c.norm_eps)))
        b.mark(x)
    b.multiply(b.wanted(b.rms_norm(x, w.embedding_norm, c.norm_eps)), head)  # Despite its name, it is the final norm.


def _short_conv(b: Builder, c: Config, w: Weights, x: Operation) -> Operation:
    """A convolution with a gate on each side, and no activation."""
    gates_in, gates_out, values = split(w.in_proj, x.width, [x.width] * 3, bias=c.conv_bias)
    weight = w.conv.weight.floats(x.width, 1, c.conv_L_cache)[:, 0]
    bias = w.conv.bias.floats(x.width) if c.conv_bias else None
    mixed = b.conv(b.gate(project(b, x, values), project(b, x, gates_in)), weight, bias)
    return b.linear(b.gate(mixed, project(b, x, gates_out)), (w.out_proj, x.width), bias=c.conv_bias)


def _attention(b: Builder, c: Config, w: Weights, x: Operation, rope: torch.Tensor) -> Operation:
    """Qwen3's attention, whose weights have other names here."""
    heads = Heads.of(c)
    queries, keys = heads.queries * heads.size, heads.kv * heads.size
    norms = HeadNorms(w.q_layernorm.weight.floats(heads.size), w.k_layernorm.weight.floats(heads.size), c.norm_eps)
    qkv = b.linear(x, (w.q_proj, queries), (w.k_proj, keys), (w.v_proj, keys))
    return b.linear(b.attention(qkv, heads, rope=rope, norms=norms), (w.out_proj, x.width))


def _mlp(b: Builder, w: Weights, x: Operation, units: int) -> Operation:
    return b.linear(b.activate(b.linear(x, (w.w1, units), (w.w3, units)), "silu", gated=True), (w.w2, x.width))
