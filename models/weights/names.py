"""The names of tensors and of their types: what a family knows a weight by, and what kind of weight it is."""

import re

import torch

# A name may begin with those of the classes around the decoder, which differ by how the model was saved.
_WRAPPERS = re.compile(r"^(model\.|transformer\.|language_model\.|backbone\.)+")
# Published checkpoints keep names that transformers has since changed in its modules.
_RENAMED = {
    re.compile(r"(?<=\.block_sparse_moe\.)input_linear\.weight$"): "experts.gate_up_proj",  # Granite's three.
    re.compile(r"(?<=\.block_sparse_moe\.)output_linear\.weight$"): "experts.down_proj",
    re.compile(r"(?<=\.block_sparse_moe\.router)\.layer\."): ".",
    re.compile(r"\.block_sparse_moe\.(?=gate\.|experts\.\d+\.w)"): ".mlp.",  # Mixtral's.
    re.compile(r"(\.experts\.\d+)\.w1\."): r"\1.gate_proj.",  # Mixtral's and LFM2's three.
    re.compile(r"(\.experts\.\d+)\.w3\."): r"\1.up_proj.",
    re.compile(r"(\.experts\.\d+)\.w2\."): r"\1.down_proj.",
    re.compile(r"\.moe\.(?=experts\.\d)"): ".",  # Some quantisers' name for Gemma 4's.
}
# The parts of a multimodal model that read images or sound, and the buffers that old versions of transformers saved.
_TOWERS = "vision_tower|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio|vision_embedder"
NOT_FOR_TEXT = re.compile(rf"^({_TOWERS})\.|\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$")
# The embeddings and the head, whose errors go straight into the logits.
TABLES = re.compile(r"^(embed_tokens|embed_tokens_per_layer|embeddings|lm_head|wte|wpe)\.")
EMBEDDINGS, HEAD = ("embed_tokens.weight", "embeddings.weight", "wte.weight"), "lm_head.weight"
# Routers, and other matrices of a few rows that each decide for a whole expert or head.
GATES = re.compile(r"\.(gate|router|router\.proj|shared_expert_gate|in_proj_(a|b|ba))\.weight$")
# What some routers add to their scores. It may be a hundred times their spread, which 16 bits would drown.
CHOICE_BIASES = re.compile(r"\.(e_score_correction_bias|expert_bias)$")
# All experts of a layer in one tensor, with a matrix for each or a bias for each.
_STACKS = re.compile(r"\.experts\.(gate_up|up|down)_proj$")
_STACKED_BIASES = re.compile(r"\.experts\.\w+_bias$")


def is_large(name: str, dimensions: int) -> bool:
    """Whether a tensor is among the matrices that make a model's size. The others may be float32 beside 16-bit ones."""
    if GATES.search(name) or _STACKED_BIASES.search(name):
        return False
    return dimensions == 2 or bool(_STACKS.search(name))


def short_name(name: str) -> str:
    """The name that a family asks for: that of transformers' parameter, less the classes around the decoder."""
    name = _WRAPPERS.sub("", name)
    for old, new in _RENAMED.items():
        name = old.sub(new, name)
    return name


def type_name(dtype: torch.dtype) -> str:
    """A type as the settings and messages spell it, such as `bfloat16`."""
    return str(dtype).removeprefix("torch.")
