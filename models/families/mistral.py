"""Mistral, whose layers all have the same window or none; Ministral, which says so layer by layer; and Mixtral."""

from foredraft.models.families.blocks import Config, Sublayer, self_attention, sliding_window
from foredraft.models.families.experts import mixture
from foredraft.models.families.llama import llama_decoder
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation, Routing
from foredraft.models.weights.tensors import Weights


def mistral(b: Builder, c: Config, w: Weights) -> None:
    llama_decoder(b, c, w, _attention(b, c))


def mixtral(b: Builder, c: Config, w: Weights) -> None:
    def feed_forward(_layer: int, mlp: Weights, x: Operation) -> Operation:
        routing = Routing(c.num_experts_per_tok)
        return mixture(b, mlp, x, c.num_local_experts, c.intermediate_size, routing, c.hidden_act)

    llama_decoder(b, c, w, _attention(b, c), feed_forward)


def _attention(b: Builder, c: Config) -> Sublayer:
    rope = rope_table(b, c)

    def attend(layer: int, attention: Weights, x: Operation) -> Operation:
        window = sliding_window(c, layer) if c.model_type == "ministral" else c.sliding_window
        return self_attention(b, c, attention, x, rope=rope, window=window)

    return attend
