"""Mistral, whose layers all have the same window or none, and Ministral, which says so layer by layer."""

from foredraft.models.families.blocks import (
    Config,
    self_attention,
    sliding_window,
)
from foredraft.models.families.llama import llama_decoder
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.tensors import Weights


def mistral(b: Builder, c: Config, w: Weights) -> None:
    rope = rope_table(b, c)

    def attend(layer: int, attention: Weights, x: Operation) -> Operation:
        window = sliding_window(c, layer) if c.model_type == "ministral" else c.sliding_window
        return self_attention(b, c, attention, x, rope=rope, window=window)

    llama_decoder(b, c, w, attend)
