"""EAGLE-3: a head of Llama's or Qwen3's layers, whose first attention reads the token and the feature side by side."""

from functools import partial

from foredraft.models.families.blocks import Config, gated_mlp, head_norms, self_attention
from foredraft.models.families.eagle3_config import Eagle3Config
from foredraft.models.families.heads import head_output
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.matrix import Matrix
from foredraft.models.weights.tensors import Weights


def eagle3(b: Builder, config: Eagle3Config, w: Weights, embedding: Matrix, head: Matrix) -> None:
    """Guesses one token from each row. The features come projected already: `fc` runs on the target."""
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
        # A head in the original layout has no norms of its queries and keys, whatever its type.
        norms = head_norms(c, layer.self_attn) if layer.self_attn.q_norm.weight.exists() else None
        attention = partial(self_attention, b, c, layer.self_attn, rope=rope, norms=norms, window=_window(c, index))
        x = b.add(x, attention(normed, c.attention_bias))
        if layer is layers[-1]:
            x = b.wanted(x)  # The other rows have stored their keys and values, which is all that they are read for.
        normed = norm(x, layer.post_attention_layernorm)
        x = b.add(x, gated_mlp(b, c, layer.mlp, normed, c.hidden_act, bias=getattr(c, "mlp_bias", False)))
    normed = norm(x, w.norm)
    head_output(b, b.scale(b.multiply(normed, head), config.logit_scale), normed if config.norm_output else x)


def _window(c: Config, layer: int) -> int | None:
    kinds = getattr(c, "layer_types", None)
    return c.sliding_window if kinds and kinds[layer] == "sliding_attention" else None
