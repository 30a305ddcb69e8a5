"""Qwen2, with biases on its queries, keys and values, and Qwen3, with norms of each head instead."""

from foredraft.models.families.blocks import (
    Config,
    head_norms,
    self_attention,
    sliding_window,
)
from foredraft.models.families.llama import llama_decoder
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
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
