"""Gemma 2 and 3: a norm on each side of every sublayer, weights of 1 + w in the norms, and soft caps."""

from collections.abc import Callable
from typing import Any

from foredraft.models.families.blocks import (
    Config,
    embedding_and_head,
    gated_mlp,
    head_norms,
    self_attention,
    sliding_window,
)
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.tensors import Weights


def gemma2(b: Builder, c: Config, w: Weights) -> None:
    rope = rope_table(b, c)
    _decoder(b, c, w, lambda _layer, _attention: {"rope": rope, "cap": c.attn_logit_softcapping})


def gemma3(b: Builder, c: Config, w: Weights) -> None:
    """Gemma 3 norms each head where Gemma 2 caps the scores, and its sliding layers have a RoPE of their own."""
    ropes = {layer_type: rope_table(b, c, layer_type) for layer_type in set(c.layer_types)}

    def options(layer: int, attention: Weights) -> dict[str, Any]:
        return {"rope": ropes[c.layer_types[layer]], "norms": head_norms(c, attention, offset=1.0)}

    _decoder(b, c, w, options)


def _decoder(b: Builder, c: Config, w: Weights, attention_options: Callable[[int, Weights], dict[str, Any]]) -> None:
    def norm(x: Operation, module: Weights) -> Operation:
        return b.rms_norm(x, module, c.rms_norm_eps, offset=1.0)

    embedding, head = embedding_and_head(c, w.embed_tokens, w.lm_head)
    x = b.scale(b.embed(embedding), c.hidden_size**0.5)
    for index, layer in enumerate(w.layers.numbered(c.num_hidden_layers)):
        options = attention_options(index, layer.self_attn)
        options |= {"scale": c.query_pre_attn_scalar**-0.5, "window": sliding_window(c, index)}
        update = self_attention(b, c, layer.self_attn, norm(x, layer.input_layernorm), c.attention_bias, **options)
        x = b.add(x, norm(update, layer.post_attention_layernorm))
        update = gated_mlp(b, c, layer.mlp, norm(x, layer.pre_feedforward_layernorm), c.hidden_activation)
        x = b.add(x, norm(update, layer.post_feedforward_layernorm))
        b.mark(x)
    b.soft_cap(b.multiply(b.wanted(norm(x, w.norm)), head), c.final_logit_softcapping)
