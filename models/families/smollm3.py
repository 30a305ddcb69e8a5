"""SmolLM3: Llama, with some layers that have no positions at all."""

from foredraft.models.families.blocks import Config, self_attention, sliding_window
from foredraft.models.families.llama import llama_decoder
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.tensors import Weights


def smollm3(b: Builder, c: Config, w: Weights) -> None:
    table = rope_table(b, c)

    def attend(layer: int, attention: Weights, x: Operation) -> Operation:
        rope = table if c.no_rope_layers[layer] else None  # Despite its name, it has a 1 for a layer with RoPE.
        return self_attention(b, c, attention, x, c.attention_bias, rope=rope, window=sliding_window(c, layer))

    llama_decoder(b, c, w, attend, mlp_bias=c.mlp_bias)
