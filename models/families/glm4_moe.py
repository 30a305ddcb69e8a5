"""GLM-4.5 to 4.7: a few dense layers and then experts beside a shared one, with RoPE on a part of each head."""

from functools import partial

import torch

from foredraft.models.families.blocks import Config, embedding_and_head, gated_mlp, head_norms, self_attention
from foredraft.models.families.experts import grouped_routing, mixture
from foredraft.models.families.heads import MtpModules, mtp_head
from foredraft.models.families.llama import llama_decoder
from foredraft.models.families.rope import partial_rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.tensors import Weights


def glm4_moe(b: Builder, c: Config, w: Weights) -> None:
    rope = partial_rope_table(b, c)

    def feed_forward(layer: int, mlp: Weights, x: Operation) -> Operation:
        return gated_mlp(b, c, mlp, x, c.hidden_act) if layer < c.first_k_dense_replace else _experts(b, c, mlp, x)

    for extra in range(c.num_nextn_predict_layers):  # The layers that draft follow the model's own.
        w.layers[c.num_hidden_layers + extra].skip()
    llama_decoder(b, c, w, lambda _layer, attention, x: _attention(b, c, attention, x, rope), feed_forward)


def glm4_moe_mtp(b: Builder, c: Config, w: Weights) -> None:
    """The MTP head, which may have tables of its own. Of several layers, the first serves every depth."""
    layer = w.layers[c.num_hidden_layers]
    own_tables = (layer.embed_tokens.weight, layer.shared_head.head.weight)
    embedding, head = (
        own.matrix(c.vocab_size, c.hidden_size) if own.exists() else targets
        for own, targets in zip(own_tables, embedding_and_head(c, w.embed_tokens, w.lm_head), strict=True)
    )
    mtp_head(
        b,
        MtpModules(layer.enorm, layer.hnorm, layer.eh_proj, layer, layer.shared_head.norm),
        (embedding, head),
        norm=partial(b.rms_norm, epsilon=c.rms_norm_eps),
        attend=partial(_attention, b, c, rope=partial_rope_table(b, c)),
        feed_forward=partial(_experts, b, c),
    )


def _attention(b: Builder, c: Config, w: Weights, x: Operation, rope: torch.Tensor) -> Operation:
    norms = head_norms(c, w) if c.use_qk_norm else None
    return self_attention(b, c, w, x, c.attention_bias, output_bias=False, rope=rope, norms=norms)


def _experts(b: Builder, c: Config, w: Weights, x: Operation) -> Operation:
    units = c.moe_intermediate_size
    routed = mixture(b, w, x, c.n_routed_experts, units, grouped_routing(c, w.gate), c.hidden_act)
    if not c.n_shared_experts:
        w.shared_experts.skip()  # transformers saves its empty matrices.
        return routed
    return b.add(routed, gated_mlp(b, c, w.shared_experts, x, c.hidden_act, units=c.n_shared_experts * units))
