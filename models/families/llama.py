"""Llama, and the decoder of every family that differs from it only in its attention or its MLP."""

from foredraft.models.families.blocks import Config, Sublayer, embedding_and_head, gated_mlp, self_attention
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.tensors import Weights


def llama_decoder(
    b: Builder, c: Config, w: Weights, attend: Sublayer, feed_forward: Sublayer | None = None, mlp_bias: bool = False
) -> Operation:
    """Layers of attention and an MLP, each behind an RMS norm, and then the logits. The MLP is gated by default."""
    feed_forward = feed_forward or (lambda _layer, mlp, x: gated_mlp(b, c, mlp, x, c.hidden_act, mlp_bias))
    embedding, head = embedding_and_head(c, w.embed_tokens, w.lm_head)
    x = b.embed(embedding)
    for index, layer in enumerate(w.layers.numbered(c.num_hidden_layers)):
        x = b.add(x, attend(index, layer.self_attn, b.rms_norm(x, layer.input_layernorm, c.rms_norm_eps)))
        x = b.add(x, feed_forward(index, layer.mlp, b.rms_norm(x, layer.post_attention_layernorm, c.rms_norm_eps)))
        b.mark(x)
    return b.multiply(b.wanted(b.rms_norm(x, w.norm, c.rms_norm_eps)), head)


def llama(b: Builder, c: Config, w: Weights) -> None:
    rope = rope_table(b, c)

    def attend(_layer: int, attention: Weights, x: Operation) -> Operation:
        return self_attention(b, c, attention, x, c.attention_bias, rope=rope)

    llama_decoder(b, c, w, attend, mlp_bias=c.mlp_bias)
