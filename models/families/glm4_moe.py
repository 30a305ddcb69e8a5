"""GLM-4.5 to 4.7: a few dense layers and then experts beside a shared one, with RoPE on a part of each head."""

from foredraft.models.families.blocks import Config, gated_mlp, head_norms, self_attention
from foredraft.models.families.experts import grouped_routing, mixture
from foredraft.models.families.llama import llama_decoder
from foredraft.models.families.rope import partial_rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.tensors import Weights


def glm4_moe(b: Builder, c: Config, w: Weights) -> None:
    rope = partial_rope_table(b, c)

    def attend(_layer: int, attention: Weights, x: Operation) -> Operation:
        norms = head_norms(c, attention) if c.use_qk_norm else None
        return self_attention(b, c, attention, x, c.attention_bias, output_bias=False, rope=rope, norms=norms)

    def feed_forward(layer: int, mlp: Weights, x: Operation) -> Operation:
        if layer < c.first_k_dense_replace:
            return gated_mlp(b, c, mlp, x, c.hidden_act)
        units = c.moe_intermediate_size
        routed = mixture(b, mlp, x, c.n_routed_experts, units, grouped_routing(c, mlp.gate), c.hidden_act)
        if not c.n_shared_experts:
            mlp.shared_experts.skip()  # transformers saves its empty matrices.
            return routed
        return b.add(routed, gated_mlp(b, c, mlp.shared_experts, x, c.hidden_act, units=c.n_shared_experts * units))

    for extra in range(c.num_nextn_predict_layers):  # The layers that draft follow the model's own.
        w.layers[c.num_hidden_layers + extra].skip()
    llama_decoder(b, c, w, attend, feed_forward)
