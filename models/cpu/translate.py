"""Read a transformers model into the form that the compiled decoder runs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from foredraft.models.cpu.attention import Attention
from foredraft.models.cpu.decoder import Decoder, Mlp, Norm
from foredraft.models.cpu.linear import Linear
from foredraft.models.cpu.packing import pack_linear, stack
from foredraft.models.families import FAMILIES, Shape, find

_GELU = (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)
ACTIVATIONS = {"silu": (1.0, 0.0), "swish": (1.0, 0.0), "gelu_new": _GELU, "gelu_pytorch_tanh": _GELU}


def activation_name(config: Any) -> str:
    return getattr(config, FAMILIES[config.model_type].activation_key)


def translate(model: Any, quantize: bool) -> Decoder:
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
        return pack_linear([[_weight_and_bias(find(owner, path)) for path in paths] for owner in owners], quantize)

    rope_kind, rope = _rope_tables(model, shape)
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
            size=_weight_and_bias(find(layers[0], family.down))[0].shape[1],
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


def _weight_and_bias(module: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    weight = module.weight.detach()
    return (weight.T if isinstance(module, Conv1D) else weight), module.bias


def _rope_tables(model: Any, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """transformers' own cosines and sines for every position, computed once so that no batch can change them."""
    rotary = find(model, "model.rotary_emb")
    kinds = np.zeros(shape.layers, np.int64)
    if rotary is None:
        return kinds, np.empty((1, shape.context_length, 2, 0), np.float32)
    arguments = (torch.empty(0, dtype=torch.float32), torch.arange(shape.context_length)[None])
    if names := getattr(rotary, "layer_types", None):
        kinds[:] = [names.index(name) for name in model.config.layer_types]
    tables = [rotary(*arguments, name) for name in names] if names else [rotary(*arguments)]
    halves = [torch.stack([cos[0], sin[0]], 1)[..., : shape.head_size // 2] for cos, sin in tables]
    return kinds, torch.stack(halves).numpy()
