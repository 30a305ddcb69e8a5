"""Granite: Llama with four multipliers. Granite 4 has the type of a hybrid, even where all layers are attention."""

from collections.abc import Callable

import torch

from foredraft.models.families.blocks import (
    Config,
    embedding_and_head,
    gated_mlp,
    self_attention,
)
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.tensors import Weights


def granite(b: Builder, c: Config, w: Weights) -> None:
    _decoder(b, c, w, rope_table(b, c), lambda layer, x: gated_mlp(b, c, layer.mlp, x, c.hidden_act, c.mlp_bias))


def granite_hybrid(b: Builder, c: Config, w: Weights) -> None:
    """Only for a model with neither experts nor Mamba layers. Its gate and up are one matrix."""

    def mlp(layer: Weights, x: Operation) -> Operation:
        raised = b.linear(x, (layer.shared_mlp.input_linear, 2 * c.shared_intermediate_size))
        return b.linear(b.activate(raised, c.hidden_act, gated=True), (layer.shared_mlp.output_linear, x.width))

    _decoder(b, c, w, rope_table(b, c) if c.position_embedding_type == "rope" else None, mlp)


def _decoder(
    b: Builder, c: Config, w: Weights, rope: torch.Tensor | None, mlp: Callable[[Weights, Operation], Operation]
) -> None:
    embedding, head = embedding_and_head(c, w.embed_tokens, w.lm_head)
    x = b.scale(b.embed(embedding), c.embedding_multiplier)
    for layer in w.layers.numbered(c.num_hidden_layers):
        normed = b.rms_norm(x, layer.input_layernorm, c.rms_norm_eps)
        update = self_attention(
            b, c, layer.self_attn, normed, c.attention_bias, rope=rope, scale=c.attention_multiplier
        )
        x = b.add(x, b.scale(update, c.residual_multiplier))
        update = mlp(layer, b.rms_norm(x, layer.post_attention_layernorm, c.rms_norm_eps))
        x = b.add(x, b.scale(update, c.residual_multiplier))
        b.mark(x)
    b.scale(b.multiply(b.wanted(b.rms_norm(x, w.norm, c.rms_norm_eps)), head), 1 / c.logits_scaling)
