"""EXAONE 4.0: a norm after each sublayer and none before it, and norms of each head."""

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
from foredraft.models.weights.tensors import Weights


def exaone4(b: Builder, c: Config, w: Weights) -> None:
    embedding, head = embedding_and_head(c, w.embed_tokens, w.lm_head)
    table = rope_table(b, c)
    x = b.embed(embedding)
    for index, layer in enumerate(w.layers.numbered(c.num_hidden_layers)):
        norms, window = head_norms(c, layer.self_attn), sliding_window(c, index)
        rope = table if window or c.sliding_window is None else None  # Beside sliding layers, a full one has no RoPE.
        update = self_attention(b, c, layer.self_attn, x, rope=rope, norms=norms, window=window)
        x = b.add(x, b.rms_norm(update, layer.post_attention_layernorm, c.rms_norm_eps))
        update = gated_mlp(b, c, layer.mlp, x, c.hidden_act)
        x = b.add(x, b.rms_norm(update, layer.post_feedforward_layernorm, c.rms_norm_eps))
        b.mark(x)
    b.multiply(b.wanted(b.rms_norm(x, w.norm, c.rms_norm_eps)), head)
