"""EAGLE-3: a head of Llama's or Qwen3's layers, whose first attention reads the token and the feature side by side."""

import torch

from foredraft.models.families.blocks import Config, gated_mlp, head_norms
from foredraft.models.families.eagle3_config import Eagle3Config
from foredraft.models.families.heads import head_output
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Heads, Operation
from foredraft.models.weights.matrix import Matrix
from foredraft.models.weights.tensors import Weights


def eagle3(b: Builder, config: Eagle3Config, w: Weights, embedding: Matrix, head: Matrix) -> None:
    """The features come projected already: `fc` runs on the target."""
    c, rope = config.layer, rope_table(b, config.layer)

    def norm(x: Operation, module: Weights) -> Operation:
        return b.rms_norm(x, module, c.rms_norm_eps)

    layers = w.layers.numbered(c.num_hidden_layers)
    if w.midlayer.hidden_norm.weight.exists():  # The original layout's name for it.
        layers[0] = w.midlayer
    x = b.input(c.hidden_size)
    for index, layer in enumerate(layers):
        if index == 0:
            feature = norm(x, layer.hidden_norm)
            normed = b.concat(norm(b.embed(embedding), layer.input_layernorm), feature)
            x = feature if config.norm_before_residual else x
        else:
            normed = norm(x, layer.input_layernorm)
        x = b.add(x, _attention(b, c, layer.self_attn, normed, rope, _window(c, index)))
        if layer is layers[-1]:
            x = b.wanted(x)  # The other rows have stored their keys and values, which is all that they are read for.
        normed = norm(x, layer.post_attention_layernorm)
        x = b.add(x, gated_mlp(b, c, layer.mlp, normed, c.hidden_act, bias=getattr(c, "mlp_bias", False)))
    normed = norm(x, w.norm)
    head_output(b, b.scale(b.multiply(normed, head), config.logit_scale), normed if config.norm_output else x)


def _attention(b: Builder, c: Config, w: Weights, x: Operation, rope: torch.Tensor, window: int | None) -> Operation:
    """Its input may be wider than its result. A head in the original layout has no norms here, whatever its type."""
    heads, bias = Heads.of(c), c.attention_bias
    queries, keys = heads.queries * heads.size, heads.kv * heads.size
    qkv = b.linear(x, (w.q_proj, queries), (w.k_proj, keys), (w.v_proj, keys), bias=bias)
    norms = head_norms(c, w) if w.q_norm.weight.exists() else None
    attended = b.attention(qkv, heads, rope=rope, norms=norms, window=window)
    return b.linear(attended, (w.o_proj, c.hidden_size), bias=bias)


def _window(c: Config, layer: int) -> int | None:
    kinds = getattr(c, "layer_types", None)
    return c.sliding_window if kinds and kinds[layer] == "sliding_attention" else None
