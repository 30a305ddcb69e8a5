"""Undoes what llama.cpp's converter does to the shapes, the order and the values of tensors.

Each function changes one layer's tensors in place, or those outside the layers. They keep GGUF's names.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from foredraft.models.weights.exact import correctly_rounded
from foredraft.models.weights.formats.gguf_packed import Packed, spread
from foredraft.text.gguf.architectures.keys import Settings

Layer = dict[str, torch.Tensor | Packed]  # By a tensor's name, less `blk.N.`.
Change = Callable[[Layer, Settings], None]


class MisfitError(Exception):
    """A tensor cannot have come from the converter. The message begins with its name."""


def _cut_fused_experts(layer: Layer, _settings: Settings) -> None:
    if (fused := layer.pop("ffn_gate_up_exps.weight", None)) is None:
        return
    if len(fused.shape) != 3:
        raise MisfitError("ffn_gate_up_exps.weight is not a stack of matrices")
    units = fused.shape[1] // 2
    layer["ffn_gate_exps.weight"], layer["ffn_up_exps.weight"] = fused[:, :units], fused[:, units:]


def _unpair_rows(layer: Layer, settings: Settings) -> None:
    """Moves the two rows that RoPE turns together half a head apart again. The converter makes them neighbours."""
    head_size = settings["head_dim"]
    for name in layer.keys() & {"attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias"}:
        if (rows := layer[name].shape[0]) % head_size or head_size % 2:
            raise MisfitError(f"{name} has rows that are not whole heads of {head_size}")
        layer[name] = layer[name][np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()]


def _subtract_one_from_norms(layer: Layer, _settings: Settings) -> None:
    """Takes off the 1 that the converter folds into norms. Gated DeltaNet's norm never had it."""
    for name in layer:
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            layer[name] = _floats(layer[name]) - 1


def _transpose_products(layer: Layer, _settings: Settings) -> None:
    """Transposes GPT-2's float matrices back. A quantised one is read as [outputs, inputs] in any format."""
    for name in layer.keys() & {"attn_qkv.weight", "attn_output.weight", "ffn_up.weight", "ffn_down.weight"}:
        if isinstance(matrix := layer[name], torch.Tensor):
            layer[name] = matrix.T


def _interleave_expert_biases(layer: Layer, _settings: Settings) -> None:
    """Joins gpt-oss's biases of gate and up, whose outputs take turns."""
    names = "ffn_gate_exps.bias", "ffn_up_exps.bias"
    if layer.keys() >= set(names):
        gates, ups = (_floats(layer.pop(name)) for name in names)
        if gates.shape != ups.shape:
            raise MisfitError(f"{names[0]} has another shape than {names[1]}")
        layer["ffn_gate_up_exps.bias"] = torch.stack([gates, ups], -1).flatten(-2)


def _restore_recurrence(layer: Layer, _settings: Settings) -> None:
    """Gives a recurrent layer's small tensors their shapes again, and turns its rates back into their logarithms."""
    for name in layer.keys() & {"ssm_conv1d.weight", "shortconv.conv.weight"}:
        taps = _floats(layer[name])
        layer[name] = taps.reshape(len(taps), 1, -1)
    for name in layer.keys() & {"ssm_a", "ssm_d", "ssm_norm.weight"}:
        layer[name] = _floats(layer[name]).flatten()
    if "ssm_a" in layer:
        if not ((rates := _floats(layer["ssm_a"])) <= 0).all():
            raise MisfitError("ssm_a has a rate that would make the state grow")
        layer["ssm_a"] = correctly_rounded(torch.log, -rates)


def _restore_shared_gate(layer: Layer, _settings: Settings) -> None:
    """Makes the shared expert's gate a matrix of one row, where a file stores it as a vector."""
    if (gate := layer.get("ffn_gate_inp_shexp.weight")) is not None and len(gate.shape) == 1:
        layer["ffn_gate_inp_shexp.weight"] = _floats(gate)[None]


def _cut_qwen3_5_projections(layer: Layer, settings: Settings) -> None:
    """Takes apart the projections of Gated DeltaNet, which newer files join in pairs."""
    _, key_width, heads, head_size = _delta_net_sizes(settings)
    _cut(layer, "attn_qkv_gate", attn_qkv=2 * key_width + heads * head_size, attn_gate=heads * head_size)
    _cut(layer, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)


def _cut_qwen3_next_projections(layer: Layer, settings: Settings) -> None:
    """Gives Qwen3-Next the projections of Qwen3.5. Only its first files have `ssm_in` still whole."""
    groups, key_width, heads, head_size = _delta_net_sizes(settings)
    value_width = heads * head_size
    _ungroup(layer, "ssm_in.weight", groups, [key_width, key_width, value_width, value_width])
    _cut(layer, "ssm_in", attn_qkv=2 * key_width + value_width, attn_gate=value_width)
    _ungroup(layer, "ssm_ba.weight", groups, [heads, heads])
    _cut(layer, "ssm_ba", ssm_beta=heads, ssm_alpha=heads)


def _untile_value_heads(layer: Layer, settings: Settings) -> None:
    """Puts the value heads back in transformers' order, where those of one key head are neighbours.

    In the file, value head j reads key head j % keys.
    """
    groups, key_width, heads, head_size = _delta_net_sizes(settings)
    if groups == heads:
        return
    order = np.arange(heads).reshape(-1, groups).T.ravel()
    values = spread(order, head_size)
    channels = np.concatenate([np.arange(2 * key_width), 2 * key_width + values])
    orders = {"attn_qkv.weight": channels, "ssm_conv1d.weight": channels, "attn_gate.weight": values}
    orders |= dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"), order)
    for name in layer.keys() & orders.keys():
        _require(name, layer[name].shape[0], len(orders[name]), "rows")
        layer[name] = layer[name][orders[name]]
    if (out := layer.get("ssm_out.weight")) is not None:
        _require("ssm_out.weight", out.shape[-1], len(values), "columns")
        layer["ssm_out.weight"] = replace(out, head_order=order) if isinstance(out, Packed) else out[..., values]


def _delta_net_sizes(settings: Settings) -> tuple[int, int, int, int]:
    """The number of key heads, the width of them all, the number of value heads, and the width of one."""
    groups, key_size = settings["linear_num_key_heads"], settings["linear_key_head_dim"]
    return groups, groups * key_size, settings["linear_num_value_heads"], settings["linear_value_head_dim"]


def _ungroup(layer: Layer, name: str, groups: int, sizes: list[int]) -> None:
    """Brings together each part of a matrix whose rows are in `groups`, each with its share of every part."""
    if name in layer:
        _require(name, layer[name].shape[0], sum(sizes), "rows")
        parts = np.split(np.arange(sum(sizes)).reshape(groups, -1), np.cumsum(sizes[:-1]) // groups, axis=1)
        layer[name] = layer[name][np.concatenate([part.ravel() for part in parts])]


def _cut(layer: Layer, module: str, **rows: int) -> None:
    """Replaces a module's matrix, if the layer has it, by modules with so many of its `rows` each."""
    if (fused := layer.pop(f"{module}.weight", None)) is None:
        return
    _require(f"{module}.weight", fused.shape[0], sum(rows.values()), "rows")
    for part, count in rows.items():
        layer[f"{part}.weight"], fused = fused[:count], fused[count:]


def _require(name: str, found: int, needed: int, what: str) -> None:
    if found != needed:
        raise MisfitError(f"{name} has {found} {what}, but the model's keys need {needed}")


def _floats(tensor: torch.Tensor | Packed) -> torch.Tensor:
    if isinstance(tensor, Packed):
        raise tensor.not_a_matrix()
    return tensor.float()


_QWEN_HYBRID = (_subtract_one_from_norms, _restore_recurrence, _restore_shared_gate)
_QWEN3_5 = (*_QWEN_HYBRID, _cut_qwen3_5_projections, _untile_value_heads)
# By `general.architecture`, in the order in which they are undone.
_CHANGES: dict[str, tuple[Change, ...]] = {
    **dict.fromkeys(("granite", "granitemoe", "llama", "mistral3", "smollm3"), (_unpair_rows,)),
    **dict.fromkeys(("granitehybrid", "nemotron_h", "nemotron_h_moe"), (_unpair_rows, _restore_recurrence)),
    **dict.fromkeys(("gemma2", "gemma3"), (_subtract_one_from_norms,)),
    **dict.fromkeys(("lfm2", "lfm2moe"), (_restore_recurrence,)),
    **dict.fromkeys(("qwen35", "qwen35moe"), _QWEN3_5),
    "qwen3next": (*_QWEN_HYBRID, _cut_qwen3_next_projections),
    "gpt-oss": (_interleave_expert_biases,),
    "gpt2": (_transpose_products,),
}


def undo_changes(layer: Layer, architecture: str, settings: Settings) -> None:
    """Undoes all that the converter does for that architecture. Gate and up are apart afterwards in any stack."""
    for change in (_cut_fused_experts, *_CHANGES.get(architecture, ())):
        change(layer, settings)
