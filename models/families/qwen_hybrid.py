"""Qwen3-Next, and Qwen3.5 and its successors: Gated DeltaNet in most layers, and gated attention in the others."""

import torch

from foredraft.models.families.blocks import Config, Sublayer, embedding_and_head, gated_mlp, head_norms
from foredraft.models.families.experts import mixture
from foredraft.models.families.fused import project, split, whole
from foredraft.models.families.heads import MtpModules, mtp_head
from foredraft.models.families.qwen import has_experts
from foredraft.models.families.rope import partial_rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Heads, Operation, Routing, ScanHeads
from foredraft.models.weights.exact import correctly_rounded
from foredraft.models.weights.tensors import Weights


def qwen3_5(b: Builder, c: Config, w: Weights) -> None:
    _decoder(b, c, w, lambda _layer, mlp, x: gated_mlp(b, c, mlp, x, c.hidden_act))


def qwen3_5_moe(b: Builder, c: Config, w: Weights) -> None:
    _decoder(b, c, w, lambda _layer, mlp, x: _experts(b, c, mlp, x, renormalize=True))


def qwen3_next(b: Builder, c: Config, w: Weights) -> None:
    def feed_forward(layer: int, mlp: Weights, x: Operation) -> Operation:
        if has_experts(c, layer):
            return _experts(b, c, mlp, x, c.norm_topk_prob)
        return gated_mlp(b, c, mlp, x, c.hidden_act)

    _decoder(b, c, w, feed_forward)


def qwen_mtp(b: Builder, c: Config, w: Weights) -> None:
    """The MTP head of all three. Its layer always attends. Of several layers, the first serves every depth."""
    mtp, rope = w.mtp, partial_rope_table(b, c)

    def feed_forward(mlp: Weights, x: Operation) -> Operation:
        if not mlp.gate.weight.exists():
            return gated_mlp(b, c, mlp, x, c.hidden_act)
        return _experts(b, c, mlp, x, renormalize=c.model_type != "qwen3_next" or c.norm_topk_prob)

    for deeper in range(1, getattr(c, "mtp_num_hidden_layers", None) or 1):
        mtp.layers[deeper].skip()
    mtp_head(
        b,
        MtpModules(mtp.pre_fc_norm_embedding, mtp.pre_fc_norm_hidden, mtp.fc, mtp.layers[0], mtp.norm),
        embedding_and_head(c, w.embed_tokens, w.lm_head),
        norm=lambda x, module: b.rms_norm(x, module, c.rms_norm_eps, offset=1.0),
        attend=lambda attention, x: _gated_attention(b, c, attention, x, rope),
        feed_forward=feed_forward,
    )


def _decoder(b: Builder, c: Config, w: Weights, feed_forward: Sublayer) -> None:
    def norm(x: Operation, module: Weights) -> Operation:
        return b.rms_norm(x, module, c.rms_norm_eps, offset=1.0)

    w.mtp.skip()  # The head that drafts.
    embedding, head = embedding_and_head(c, w.embed_tokens, w.lm_head)
    rope = partial_rope_table(b, c)
    x = b.embed(embedding)
    for index, layer in enumerate(w.layers.numbered(c.num_hidden_layers)):
        normed = norm(x, layer.input_layernorm)
        if c.layer_types[index] == "linear_attention":
            x = b.add(x, _gated_delta_net(b, c, layer.linear_attn, normed))
        else:
            x = b.add(x, _gated_attention(b, c, layer.self_attn, normed, rope))
        x = b.add(x, feed_forward(index, layer.mlp, norm(x, layer.post_attention_layernorm)))
        b.mark(x)
    b.multiply(b.wanted(norm(x, w.norm)), head)


def _gated_attention(b: Builder, c: Config, w: Weights, x: Operation, rope: torch.Tensor) -> Operation:
    """Attention whose result is gated. `q_proj` has each head's query and then that head's gates."""
    heads, bias = Heads.of(c), c.attention_bias
    queries, gates = split(w.q_proj, x.width, [heads.size, heads.size], heads.queries, bias)
    keys, values = (whole(module, x.width, heads.kv * heads.size, bias) for module in (w.k_proj, w.v_proj))
    attended = b.attention(project(b, x, queries, keys, values), heads, rope=rope, norms=head_norms(c, w, offset=1.0))
    return b.linear(b.gate(attended, project(b, x, gates), "sigmoid"), (w.o_proj, x.width), bias=bias)


def _gated_delta_net(b: Builder, c: Config, w: Weights, x: Operation) -> Operation:
    """A convolution, a scan, a norm of each head, and then a gate. This norm alone has no 1 added to its weight."""
    heads = ScanHeads(c.linear_num_key_heads, c.linear_num_value_heads, c.linear_key_head_dim, c.linear_value_head_dim)
    value_width = heads.values * heads.value_size
    channels = 2 * heads.keys * heads.key_size + value_width
    if c.model_type == "qwen3_next":  # It fuses the projections, and orders their rows by key head.
        sizes, sharing = [heads.key_size] * 2 + [value_width // heads.keys] * 2, heads.values // heads.keys
        *qkv, gates = split(w.in_proj_qkvz, x.width, sizes, heads.keys)
        strengths, steps = split(w.in_proj_ba, x.width, [sharing, sharing], heads.keys)
    else:
        qkv, gates = [whole(w.in_proj_qkv, x.width, channels)], whole(w.in_proj_z, x.width, value_width)
        strengths, steps = whole(w.in_proj_b, x.width, heads.values), whole(w.in_proj_a, x.width, heads.values)
    weight = w.conv1d.weight.floats(channels, 1, c.linear_conv_kernel_dim)[:, 0]
    scanned = b.scan(
        b.conv(project(b, x, *qkv), weight, None, c.hidden_act),
        project(b, x, steps, strengths),
        heads,
        delta_rule=True,
        rates=-correctly_rounded(torch.exp, w.A_log.floats(heads.values)),
        step_bias=w.dt_bias.floats(heads.values),
    )
    normed = b.normalize(scanned, w.norm.weight.floats(heads.value_size), c.rms_norm_eps)
    return b.linear(b.gate(normed, project(b, x, gates), "silu"), (w.out_proj, x.width))


def _experts(b: Builder, c: Config, w: Weights, x: Operation, renormalize: bool) -> Operation:
    """Routed experts plus a shared one, which has one gate for its whole result."""
    routing = Routing(c.num_experts_per_tok, renormalize=renormalize)
    routed = mixture(b, w, x, c.num_experts, c.moe_intermediate_size, routing, c.hidden_act)
    shared = gated_mlp(b, c, w.shared_expert, x, c.hidden_act, units=c.shared_expert_intermediate_size)
    return b.add(routed, b.gate(shared, b.linear(x, (w.shared_expert_gate, 1)), "sigmoid"))
