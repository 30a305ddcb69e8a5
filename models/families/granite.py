"""Granite: Llama with four multipliers. Some have experts, and Granite 4 may have Mamba2 layers too."""

from collections.abc import Callable

import torch

from foredraft.models.families.blocks import Config, embedding_and_head, gated_mlp, self_attention
from foredraft.models.families.experts import read_experts
from foredraft.models.families.mamba2 import mamba2
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation, Routing, ScanHeads
from foredraft.models.weights.tensors import Weights


def granite(b: Builder, c: Config, w: Weights) -> None:
    _decoder(b, c, w, rope_table(b, c), lambda layer, x: gated_mlp(b, c, layer.mlp, x, c.hidden_act, c.mlp_bias))


def granite_moe(b: Builder, c: Config, w: Weights) -> None:
    _decoder(b, c, w, rope_table(b, c), lambda layer, x: _experts(b, c, layer.block_sparse_moe, x))


def granite_hybrid(b: Builder, c: Config, w: Weights) -> None:
    """Every layer has a shared MLP, whose gate and up are one matrix. Experts, if there are any, are added to it."""

    def mlp(layer: Weights, x: Operation) -> Operation:
        raised = b.multiply(x, *layer.shared_mlp.input_linear.weight.halves(2 * c.shared_intermediate_size, x.width))
        shared = b.linear(b.activate(raised, c.hidden_act, gated=True), (layer.shared_mlp.output_linear, x.width))
        return b.add(_experts(b, c, layer.block_sparse_moe, x), shared) if c.num_local_experts else shared

    _decoder(b, c, w, rope_table(b, c) if c.position_embedding_type == "rope" else None, mlp)


def _decoder(
    b: Builder, c: Config, w: Weights, rope: torch.Tensor | None, mlp: Callable[[Weights, Operation], Operation]
) -> None:
    embedding, head = embedding_and_head(c, w.embed_tokens, w.lm_head)
    x = b.scale(b.embed(embedding), c.embedding_multiplier)
    for index, layer in enumerate(w.layers.numbered(c.num_hidden_layers)):
        normed = b.rms_norm(x, layer.input_layernorm, c.rms_norm_eps)
        if c.model_type == "granitemoehybrid" and c.layer_types[index] == "linear_attention":
            update = _mamba(b, c, layer.mamba, normed)
        else:
            scale = c.attention_multiplier
            update = self_attention(b, c, layer.self_attn, normed, c.attention_bias, rope=rope, scale=scale)
        x = b.add(x, b.scale(update, c.residual_multiplier))
        update = mlp(layer, b.rms_norm(x, layer.post_attention_layernorm, c.rms_norm_eps))
        x = b.add(x, b.scale(update, c.residual_multiplier))
        b.mark(x)
    b.scale(b.multiply(b.wanted(b.rms_norm(x, w.norm, c.rms_norm_eps)), head), 1 / c.logits_scaling)


def _experts(b: Builder, c: Config, w: Weights, x: Operation) -> Operation:
    route = b.route(x, w.router.weight.floats(c.num_local_experts, x.width), Routing(c.num_experts_per_tok))
    return b.experts(x, route, read_experts(w.experts, c.num_local_experts, x.width, c.intermediate_size), c.hidden_act)


def _mamba(b: Builder, c: Config, w: Weights, x: Operation) -> Operation:
    return mamba2(
        b,
        w,
        x,
        ScanHeads(c.mamba_n_groups, c.mamba_n_heads, c.mamba_d_state, c.mamba_d_head),
        taps=c.mamba_d_conv,
        activation=c.hidden_act,
        epsilon=c.rms_norm_eps,
        bias=c.mamba_proj_bias,
        conv_bias=c.mamba_conv_bias,
        step_limits=c.time_step_limit,
    )
