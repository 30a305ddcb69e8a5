"""The table of rotary position embeddings. It is computed once, at load, so that no batch can change it."""

from contextlib import nullcontext

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foredraft.models.families.blocks import Config
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Heads
from foredraft.models.weights.exact import CorrectlyRoundedPowers


def rope_table(b: Builder, c: Config, layer_type: str | None = None, rotary_share: float = 1.0) -> torch.Tensor:
    """float32 [position, cosine or sine, pairs]. `rotary_share` is how much of a head is rotated."""
    parameters = c.rope_parameters[layer_type] if layer_type else c.rope_parameters
    with CorrectlyRoundedPowers() if b.portable else nullcontext():
        if (kind := parameters["rope_type"]) == "default":
            width = int(Heads.of(c).size * rotary_share)
            frequencies, gain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
        else:
            longest = b.shape.context_length if kind == "longrope" else None
            frequencies, gain = ROPE_INIT_FUNCTIONS[kind](c, seq_len=longest, layer_type=layer_type)
    return b.rope_table(frequencies, gain)


def partial_rope_table(b: Builder, c: Config) -> torch.Tensor:
    """The table of a family that obeys `partial_rotary_factor`. Llama's code passes over it."""
    return rope_table(b, c, rotary_share=c.rope_parameters.get("partial_rotary_factor", 1.0))


def takes_long_factors(c: Config, context_length: int) -> bool:
    """Whether a model with 'longrope' is served with a longer context than the one that it was first trained on."""
    parameters = getattr(c, "rope_parameters", None) or {}
    return parameters.get("rope_type") == "longrope" and context_length > parameters["original_max_position_embeddings"]
