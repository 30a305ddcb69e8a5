"""Published block drafters' shapes, cut down to one layer, as programs with no weights behind them."""

from dataclasses import replace

import torch
from dflash.model import DFlash2DraftModel
from transformers import Qwen3Config

from foredraft.models.families.dflash import dflash, dflash_ingest
from foredraft.models.families.dflash_config import read_config
from foredraft.models.program.builder import Builder
from foredraft.models.program.taps import Taps
from foredraft.models.weights.tensors import Tensors, Weights

# By the name of the target's shape. The taps are as many as the real ones, but among the excerpt's layers.
DFLASH2 = {
    "qwen3.8-27b": {"hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320, "is_causal": False}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "num_target_layers": 2}
    | {"layer_types": ["sliding_attention"], "use_sliding_window": True, "sliding_window": 2048}
    | {"block_size": 8, "mask_token_id": 248070, "target_layer_ids": [0, 0, 0, 0, 0]}
    | {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
}


def dflash2_of(name, target):
    """The program of the drafter for the model `target`, which has the shape `name`, and its taps on that."""
    settings = DFLASH2[name] | {"num_hidden_layers": 1, "max_position_embeddings": 64}
    config, width = read_config(name, settings), settings["hidden_size"]
    with torch.device("meta"):
        made = DFlash2DraftModel(Qwen3Config(**settings, dflash_config=settings)).to(target.dtype)
    state = {key: x if x.ndim == 2 else torch.ones_like(x, device="cpu") for key, x in made.state_dict().items()}
    weights = Weights(Tensors("a drafter", state | {"lm_head.weight": target.lm_head.weight}, target.dtype))
    table = weights.lm_head.weight.matrix(settings["vocab_size"], width)  # The embedding has the same shape.
    drafting, ingesting = (Builder(config.shape, target.dtype) for _ in range(2))
    dflash(drafting, config, weights, table, table)
    dflash_ingest(ingesting, config, weights)
    taps = Taps(config.taps, weights.fc.weight.matrix(width, len(config.taps) * width), config.layer.rms_norm_eps)
    return replace(drafting.finish(), ingest=ingesting.finish().operations), taps
