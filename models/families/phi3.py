"""Phi-3 and Phi-4: Llama with its projections fused in the file, and RoPE on only a part of each head."""

from foredraft.models.families.blocks import Config, embedding_and_head
from foredraft.models.families.rope import partial_rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Heads
from foredraft.models.weights.tensors import Weights


def phi3(b: Builder, c: Config, w: Weights) -> None:
    embedding, head = embedding_and_head(c, w.embed_tokens, w.lm_head)
    heads, rope = Heads.of(c), partial_rope_table(b, c)
    x = b.embed(embedding)
    for layer in w.layers.numbered(c.num_hidden_layers):
        normed = b.rms_norm(x, layer.input_layernorm, c.rms_norm_eps)
        qkv = b.linear(normed, (layer.self_attn.qkv_proj, (heads.queries + 2 * heads.kv) * heads.size))
        attended = b.attention(qkv, heads, rope=rope, window=c.sliding_window)
        x = b.add(x, b.linear(attended, (layer.self_attn.o_proj, x.width)))
        normed = b.rms_norm(x, layer.post_attention_layernorm, c.rms_norm_eps)
        raised = b.linear(normed, (layer.mlp.gate_up_proj, 2 * c.intermediate_size))
        x = b.add(x, b.linear(b.activate(raised, c.hidden_act, gated=True), (layer.mlp.down_proj, x.width)))
        b.mark(x)
    b.multiply(b.wanted(b.rms_norm(x, w.norm, c.rms_norm_eps)), head)
