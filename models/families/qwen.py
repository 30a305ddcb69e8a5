"""Qwen2, with biases on its queries, keys and values, and Qwen3, with norms of each head instead, and maybe experts."""

from foredraft.models.families.blocks import Config, gated_mlp, head_norms, self_attention, sliding_window
from foredraft.models.families.experts import mixture
from foredraft.models.families.llama import llama_decoder
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation, Routing
from foredraft.models.weights.tensors import Weights


def qwen2(b: Builder, c: Config, w: Weights) -> None:
    rope = rope_table(b, c)

    def attend(layer: int, attention: Weights, x: Operation) -> Operation:
        window = sliding_window(c, layer)
        return self_attention(b, c, attention, x, bias=True, output_bias=False, rope=rope, window=window)

    llama_decoder(b, c, w, attend)


def qwen3(b: Builder, c: Config, w: Weights) -> None:
    rope = rope_table(b, c)

    def attend(layer: int, attention: Weights, x: Operation) -> Operation:
        norms, window = head_norms(c, attention), sliding_window(c, layer)
        return self_attention(b, c, attention, x, c.attention_bias, rope=rope, norms=norms, window=window)

    llama_decoder(b, c, w, attend)


def qwen3_moe(b: Builder, c: Config, w: Weights) -> None:
    rope = rope_table(b, c)

    def attend(_layer: int, attention: Weights, x: Operation) -> Operation:
        norms = head_norms(c, attention)
        return self_attention(b, c, attention, x, c.attention_bias, rope=rope, norms=norms, window=c.sliding_window)

    def feed_forward(layer: int, mlp: Weights, x: Operation) -> Operation:
        if not has_experts(c, layer):
            return gated_mlp(b, c, mlp, x, c.hidden_act)
        routing = Routing(c.num_experts_per_tok, renormalize=c.norm_topk_prob)
        return mixture(b, mlp, x, c.num_experts, c.moe_intermediate_size, routing, c.hidden_act)

    llama_decoder(b, c, w, attend, feed_forward)


def has_experts(c: Config, layer: int) -> bool:
    """Whether a layer of Qwen3 or Qwen3-Next has experts in place of its MLP."""
    return c.num_experts > 0 and layer not in c.mlp_only_layers and (layer + 1) % c.decoder_sparse_step == 0
