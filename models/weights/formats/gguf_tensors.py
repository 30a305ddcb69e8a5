"""The tensors of a GGUF model under transformers' names, with the converter's changes undone."""

import re
from pathlib import Path

import numpy as np
import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.weights.formats.gguf_blocks import READERS
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.quantized import Quantized
from foredraft.models.weights.tensors import Stored
from foredraft.text.gguf.config import ROPE_TENSORS, Settings
from foredraft.text.gguf.header import TensorInfo
from foredraft.text.gguf.model import GgufModel

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FLOAT16_EXPONENT = 0x7C00  # All of these bits are set in an infinity or a NaN.
_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<part>weight|bias)")

# transformers' name for each of GGUF's modules. A layer's number goes in the braces.
_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "model.layers.{}.input_layernorm",
    "attn_q": "model.layers.{}.self_attn.q_proj",
    "attn_k": "model.layers.{}.self_attn.k_proj",
    "attn_v": "model.layers.{}.self_attn.v_proj",
    "attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "attn_k_norm": "model.layers.{}.self_attn.k_norm",
    "attn_output": "model.layers.{}.self_attn.o_proj",
    "ffn_norm": "model.layers.{}.post_attention_layernorm",
    "ffn_gate": "model.layers.{}.mlp.gate_proj",
    "ffn_up": "model.layers.{}.mlp.up_proj",
    "ffn_down": "model.layers.{}.mlp.down_proj",
}
_POST_NORMS = _LLAMA | {
    "post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
_PHI3 = _LLAMA | {"attn_qkv": "model.layers.{}.self_attn.qkv_proj", "ffn_up": "model.layers.{}.mlp.gate_up_proj"}
_GRANITE_MOE = _LLAMA | {
    "ffn_gate_inp": "model.layers.{}.block_sparse_moe.router",
    "ffn_gate_exps": "model.layers.{}.block_sparse_moe.experts.#.gate_proj",
    "ffn_up_exps": "model.layers.{}.block_sparse_moe.experts.#.up_proj",
    "ffn_down_exps": "model.layers.{}.block_sparse_moe.experts.#.down_proj",
}
_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_norm": "transformer.h.{}.ln_1",
    "attn_qkv": "transformer.h.{}.attn.c_attn",
    "attn_output": "transformer.h.{}.attn.c_proj",
    "ffn_norm": "transformer.h.{}.ln_2",
    "ffn_up": "transformer.h.{}.mlp.c_fc",
    "ffn_down": "transformer.h.{}.mlp.c_proj",
}
# By `model_type`, here and below. The others have Llama's.
_MODULES = {
    "exaone4": _POST_NORMS,
    "gemma2": _POST_NORMS,
    "gemma3_text": _POST_NORMS,
    "gpt2": _GPT2,
    "phi3": _PHI3,
    "granitemoe": _GRANITE_MOE,
}
# The converter puts the two rows that RoPE turns together side by side. transformers has them half a head apart.
_PAIRS_ROWS = ("granite", "granitemoe", "llama", "smollm3")
_ADDS_ONE_TO_NORMS = ("gemma2", "gemma3_text")


def map_gguf_tensors(model: GgufModel, settings: Settings) -> dict[str, Stored]:
    """Maps the model's files. A tensor that transformers has no name for keeps its own, and so stays unread."""
    family = settings["model_type"]
    mapped = {file: torch.from_file(file, size=Path(file).stat().st_size, dtype=torch.uint8) for file in model.files}
    stored: dict[str, Stored] = {}
    for name, info in model.tensors.items():
        if name in ROPE_TENSORS:
            continue
        if len(info.shape) == 3 and "#" in (original := _original_name(name, _MODULES.get(family, _LLAMA))):
            for expert, data in enumerate(mapped[info.file][info.start : info.end].chunk(info.shape[0])):
                stored[original.replace("#", str(expert))] = _read(
                    name, info._replace(shape=info.shape[1:]), data, None
                )
            continue
        has_paired_rows = family in _PAIRS_ROWS and (".attn_q." in name or ".attn_k." in name)
        order = _unpaired(name, info, settings["head_dim"]) if has_paired_rows else None
        tensor = _read(name, info, mapped[info.file][info.start : info.end], order)
        if isinstance(tensor, torch.Tensor):
            if name.endswith("norm.weight"):
                _refuse_hole(name, info, tensor)
            if family in _ADDS_ONE_TO_NORMS and name.endswith("norm.weight"):
                tensor = tensor.float() - 1
            if family == "gpt2" and name.startswith("blk.") and tensor.ndim == 2:
                tensor = tensor.T
        stored[_original_name(name, _MODULES.get(family, _LLAMA))] = tensor
    return stored


def _refuse_hole(name: str, info: TensorInfo, norm: torch.Tensor) -> None:
    """Some downloaders make a file of the full size first. Every layer has a norm, so a hole of that size shows."""
    if not norm.any():
        raise StartupError(f"{info.file} is damaged, or its download has not finished: {name} is all zeros")


def _original_name(name: str, modules: dict[str, str]) -> str:
    parsed = _NAME.fullmatch(name)
    if not parsed or not (module := modules.get(parsed["module"])) or ("{}" in module) != bool(parsed["layer"]):
        return name
    return f"{module.format(parsed['layer'])}.{parsed['part']}"


def _unpaired(name: str, info: TensorInfo, head_size: int) -> np.ndarray:
    """For each row of the original, its place in the file."""
    if info.shape[0] % head_size or head_size % 2:
        raise StartupError(f"{info.file} is damaged: the rows of {name} are not whole heads of {head_size}")
    return np.arange(info.shape[0]).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()


def _read(name: str, info: TensorInfo, data: torch.Tensor, order: np.ndarray | None) -> Stored:
    """The tensor in the bytes `data`, with its rows in that `order`. Only floats in another order are read at once."""
    if dtype := _FLOAT_TYPES.get(info.type.name):
        floats = data.view(dtype).view(info.shape)
        return floats if order is None else floats[torch.from_numpy(order)]
    if len(info.shape) != 2:
        raise StartupError(f"{info.file} stores {name} as {info.type.name}, but only matrices may be quantised")
    blocks = data.numpy().reshape(info.shape[0], -1, info.type.block_bytes)

    def read_rows(kept: range) -> Quantized:
        rows = slice(kept.start, kept.stop)
        quantized = READERS[info.type.name](blocks[rows if order is None else order[rows]])
        for factor in (*quantized.scales[:1], *quantized.offsets[:1]):
            if (factor.values.numpy().view(np.uint16) & _FLOAT16_EXPONENT == _FLOAT16_EXPONENT).any():
                raise StartupError(f"{info.file} is damaged: {name} has a scale that is not a finite number")
        return quantized

    return QuantizedMatrix.of(read_rows, *info.shape)
