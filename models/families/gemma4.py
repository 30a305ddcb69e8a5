"""Gemma 4: Gemma 3's layers with plain weights in the norms, wider heads in the full layers, and three options.

The last layers may share the keys and values of earlier ones. Each layer may have a small embedding of its own. And
there may be experts beside the MLP.
"""

import torch

from foredraft.models.families.blocks import Config, embedding_and_head, gated_mlp, sliding_window
from foredraft.models.families.experts import read_experts
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import HeadNorms, Heads, Operation, Routing
from foredraft.models.weights.tensors import Weights


def gemma4(b: Builder, c: Config, w: Weights) -> None:
    def norm(x: Operation, module: Weights) -> Operation:
        return b.rms_norm(x, module, c.rms_norm_eps)

    is_unified = c.model_type == "gemma4_unified_text"  # It has neither experts nor embeddings for each layer.
    embedding, head = embedding_and_head(c, w.embed_tokens, w.lm_head)
    attention = _Attention(b, c)
    x = b.scale(b.embed(embedding), c.hidden_size**0.5)
    own_width = 0 if is_unified else c.hidden_size_per_layer_input
    own_embeddings = _per_layer_embeddings(b, c, w, x) if own_width else None
    for index, layer in enumerate(w.layers.numbered(c.num_hidden_layers)):
        update = attention.record(index, layer.self_attn, norm(x, layer.input_layernorm))
        x = b.add(x, norm(update, layer.post_attention_layernorm))

        units = c.intermediate_size * (2 if c.use_double_wide_mlp and _shares_kv(c, index) else 1)
        update = gated_mlp(b, c, layer.mlp, norm(x, layer.pre_feedforward_layernorm), c.hidden_activation, units=units)
        if not is_unified and c.enable_moe_block:
            dense = norm(update, layer.post_feedforward_layernorm_1)
            update = b.add(dense, norm(_experts(b, c, layer, x), layer.post_feedforward_layernorm_2))
        x = b.add(x, norm(update, layer.post_feedforward_layernorm))

        if own_embeddings:
            own = b.slice(own_embeddings, index * own_width, own_width)
            gated = b.gate(own, b.linear(x, (layer.per_layer_input_gate, own_width)), c.hidden_activation)
            x = b.add(x, norm(b.linear(gated, (layer.per_layer_projection, x.width)), layer.post_per_layer_input_norm))
        x = b.scale(x, layer.layer_scalar.floats(1))
        b.mark(x)
    b.soft_cap(b.multiply(b.wanted(norm(x, w.norm)), head), c.final_logit_softcapping)


class _Attention:
    """Records the layers' attentions in order. One that shares reads the last plane that a layer of its type wrote."""

    def __init__(self, b: Builder, c: Config) -> None:
        self._b, self._c = b, c
        self._ropes = {kind: rope_table(b, c.per_layer_config[kind], kind) for kind in set(c.layer_types)}
        self._last_writer: dict[str, Operation] = {}

    def record(self, layer: int, w: Weights, x: Operation) -> Operation:
        b, c = self._b, self._c
        kind, heads = c.layer_types[layer], Heads.of(c.per_layer_config[layer])
        projections, query_norm = [(w.q_proj, heads.queries * heads.size)], w.q_norm.weight.floats(heads.size)
        if _shares_kv(c, layer):
            for unused in (w.k_proj, w.v_proj, w.k_norm):  # The first checkpoints have them all the same.
                unused.skip()
            sharing, key_norm = self._last_writer[kind], torch.ones(heads.size)
        else:
            v_proj = w.k_proj if c.attention_k_eq_v and kind == "full_attention" else w.v_proj
            projections += [(w.k_proj, heads.kv * heads.size), (v_proj, heads.kv * heads.size)]
            sharing, key_norm = None, w.k_norm.weight.floats(heads.size)
        attended = b.attention(
            b.linear(x, *projections, bias=c.attention_bias),
            heads,
            rope=self._ropes[kind],
            scale=1.0,
            norms=HeadNorms(query_norm, key_norm, c.rms_norm_eps, values=True),
            window=sliding_window(c, layer),
            sharing=sharing,
        )
        self._last_writer[kind] = sharing or attended
        return b.linear(attended, (w.o_proj, x.width), bias=c.attention_bias)


def _shares_kv(c: Config, layer: int) -> bool:
    return c.kv_sharing_modes[layer] == "reuse"


def _per_layer_embeddings(b: Builder, c: Config, w: Weights, embedded: Operation) -> Operation:
    """All layers' own embeddings, side by side: a second table's row, mixed with a projection of the first's."""
    each = c.hidden_size_per_layer_input
    table = w.embed_tokens_per_layer.weight.matrix(c.vocab_size_per_layer_input, c.num_hidden_layers * each)
    projected = b.scale(b.linear(embedded, (w.per_layer_model_projection, table.inputs)), c.hidden_size**-0.5)
    normed = b.normalize(projected, w.per_layer_projection_norm.weight.floats(each), c.rms_norm_eps)
    return b.scale(b.add(normed, b.scale(b.embed(table), each**0.5)), 2**-0.5)


def _experts(b: Builder, c: Config, layer: Weights, x: Operation) -> Operation:
    """A layer's mixture of experts. `x` is not normed yet: the router and the experts each have their own norm."""
    count, router = c.num_experts, layer.router
    routing = Routing(c.top_k_experts, scales=router.per_expert_scale.floats(count))
    for_router = b.normalize(x, router.scale.floats(x.width) * x.width**-0.5, c.rms_norm_eps)
    route = b.route(for_router, router.proj.weight.floats(count, x.width), routing)
    experts = read_experts(layer.experts, count, x.width, c.moe_intermediate_size)
    return b.experts(
        b.rms_norm(x, layer.pre_feedforward_layernorm_2, c.rms_norm_eps), route, experts, c.hidden_activation
    )
