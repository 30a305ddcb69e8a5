"""Read a transformers model into the form that the compiled decoder runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from foredraft.models.backends.cpu.attention import Attention
from foredraft.models.backends.cpu.decoder import Decoder, Mlp, Norm
from foredraft.models.backends.cpu.linear import Linear
from foredraft.models.backends.cpu.packing import pack_linear, stack
from foredraft.models.backends.cpu.tile import Format
from foredraft.models.families import FAMILIES, Shape, find
from foredraft.models.parts import ACTIVATIONS, activation_name, rope_tables, weight_and_bias


def translate(model: Any, quantize: bool, narrow: bool) -> Decoder:
    """`narrow` is for bfloat16 weights, and rounds what they multiply to the same type."""
    config = model.config
    family, shape = FAMILIES[config.model_type], Shape.of(config)
    layers = list(find(model, family.layers))
    attentions = [find(layer, family.attention) for layer in layers]
    epsilon = np.float32(getattr(config, family.epsilon_key))

    def norm(path: str, owners: Sequence[Any] = layers) -> Norm:
        modules = [find(owner, path) for owner in owners]
        weights, biases = (stack([getattr(module, name, None) for module in modules]) for name in ("weight", "bias"))
        return Norm(epsilon, weights + np.float32(family.norm_offset), biases)

    def linear(paths: Sequence[str], owners: Sequence[Any] = layers) -> Linear:
        packed = pack_linear([[weight_and_bias(find(owner, path)) for path in paths] for owner in owners], quantize)
        return packed._replace(format=int(Format.DOTS)) if narrow else packed

    rope_kind, rope = rope_tables(model, shape)
    windows = [family.window(module) or shape.context_length for module in attentions]
    slope, curve = ACTIVATIONS[activation_name(config)]
    return Decoder(
        before_attention=norm(family.before_attention),
        qkv=linear(family.qkv, attentions),
        attention=Attention(
            heads=config.num_attention_heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            epsilon=epsilon,
            query_norm=norm("q_norm", attentions).weight,
            key_norm=norm("k_norm", attentions).weight,
            scale=np.array([module.scaling for module in attentions], np.float32),
            window=np.array(windows, np.int64),
            causal=np.ones(shape.layers, bool),
            rope_kind=rope_kind,
            rope=rope,
        ),
        output=linear([family.output], attentions),
        after_attention=norm(family.after_attention),
        before_mlp=norm(family.before_mlp),
        mlp=Mlp(
            size=weight_and_bias(find(layers[0], family.down))[0].shape[1],
            gated=len(family.up) == 2,
            linear=np.float32(slope),
            cubic=np.float32(curve),
            up=linear(family.up),
            down=linear([family.down]),
        ),
        after_mlp=norm(family.after_mlp),
        before_head=norm(family.before_head, [model]),
        head=linear(["lm_head"], [model]),
        logit_cap=np.float32(family.logit_cap(config) or 0),
    )
