"""Nemotron-H and Nemotron 3: each layer is only one of Mamba2, attention with no positions, an MLP and experts."""

from foredraft.models.families.blocks import Config, embedding_and_head, self_attention
from foredraft.models.families.experts import grouped_routing, read_experts
from foredraft.models.families.mamba2 import mamba2
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation, ScanHeads
from foredraft.models.weights.tensors import Weights


def nemotron_h(b: Builder, c: Config, w: Weights) -> None:
    w.mtp.skip()  # The head that drafts.
    embedding, head = embedding_and_head(c, w.embeddings, w.lm_head)
    x = b.embed(embedding)
    for index, layer in enumerate(w.layers.numbered(c.num_hidden_layers)):
        normed = b.rms_norm(x, layer.norm, c.layer_norm_epsilon)
        match c.layer_types[index]:
            case "linear_attention":
                update = _mamba(b, c, layer.mixer, normed)
            case "full_attention":
                update = self_attention(b, c, layer.mixer, normed, rope=None)
            case "moe":
                update = _experts(b, c, layer.mixer, normed)
            case _:
                update = _mlp(b, c, layer.mixer, normed, c.intermediate_size)
        x = b.add(x, update)
        b.mark(x)
    b.multiply(b.wanted(b.rms_norm(x, w.norm_f, c.layer_norm_epsilon)), head)


def _mamba(b: Builder, c: Config, w: Weights, x: Operation) -> Operation:
    return mamba2(
        b,
        w,
        x,
        ScanHeads(c.n_groups, c.mamba_num_heads, c.ssm_state_size, c.mamba_head_dim),
        taps=c.conv_kernel,
        activation=c.mamba_hidden_act,
        epsilon=c.layer_norm_epsilon,
        bias=c.use_bias,
        conv_bias=c.use_conv_bias,
        step_limits=c.time_step_limit,
    )


def _mlp(b: Builder, c: Config, w: Weights, x: Operation, units: int) -> Operation:
    """An MLP with no gate. The experts have none either."""
    raised = b.linear(x, (w.up_proj, units), bias=c.mlp_bias)
    return b.linear(b.activate(raised, c.mlp_hidden_act), (w.down_proj, x.width), bias=c.mlp_bias)


def _experts(b: Builder, c: Config, w: Weights, x: Operation) -> Operation:
    """Routed experts plus a shared one. Only the routed ones may work in a narrower, latent space."""
    route = b.route(x, w.gate.weight.floats(c.n_routed_experts, x.width), grouped_routing(c, w.gate))
    latent = b.linear(x, (w.fc1_latent_proj, c.moe_latent_size), bias=c.mlp_bias) if c.moe_latent_size else x
    experts = read_experts(w.experts, c.n_routed_experts, latent.width, c.moe_intermediate_size, gated=False)
    routed = b.experts(latent, route, experts, c.mlp_hidden_act, gated=False)
    if c.moe_latent_size:
        routed = b.linear(routed, (w.fc2_latent_proj, x.width), bias=c.mlp_bias)
    return b.add(routed, _mlp(b, c, w.shared_experts, x, c.moe_shared_expert_intermediate_size or c.intermediate_size))
