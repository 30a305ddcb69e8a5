"""What every set of kernels reads from a transformers model."""

import math
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from foredraft.models.families import FAMILIES, Shape, find

# Each is x * sigmoid(slope * x + curve * x ** 3), by its slope and curve.
_GELU = (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)
ACTIVATIONS = {"silu": (1.0, 0.0), "swish": (1.0, 0.0), "gelu_new": _GELU, "gelu_pytorch_tanh": _GELU}


def activation_name(config: Any) -> str:
    return getattr(config, FAMILIES[config.model_type].activation_key)


def weight_and_bias(module: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight is [outputs, inputs]."""
    weight = module.weight.detach()
    return (weight.T if isinstance(module, Conv1D) else weight), module.bias


def rope_tables(model: Any, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """transformers' own cosines and sines for every position, computed once so that no batch can change them.

    Returns which table each layer takes, and the tables: [table, position, cosine or sine, half a head].
    """
    rotary = find(model, "model.rotary_emb")
    kinds = np.zeros(shape.layers, np.int64)
    if rotary is None:
        return kinds, np.empty((1, shape.context_length, 2, 0), np.float32)
    if names := getattr(rotary, "layer_types", None):
        kinds[:] = [names.index(name) for name in model.config.layer_types]
    tables = [rope_table(rotary, shape, name) for name in names] if names else [rope_table(rotary, shape)]
    return kinds, torch.stack(tables).numpy()


def rope_table(rotary: Any, shape: Shape, *layer_type: str) -> torch.Tensor:
    cos, sin = rotary(torch.empty(0, dtype=torch.float32), torch.arange(shape.context_length)[None], *layer_type)
    return torch.stack([cos[0], sin[0]], 1)[..., : shape.head_size // 2]
