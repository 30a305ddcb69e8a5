"""Finds the quantised modules among a safetensors checkpoint's tensors, and gives each to its reader."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.weights.formats import compressed_integers, fp4, fp8, gptq_awq
from foredraft.models.weights.formats.module import Module
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.names import type_name
from foredraft.models.weights.quantized import Quantized
from foredraft.models.weights.tensors import Stored
from foredraft.text.configs.quantization import Layout, Scheme, Schemes

_READERS: dict[Layout, Callable[[Module, Scheme], QuantizedMatrix]] = {
    Layout.FP8: fp8.read_fp8,
    Layout.INT8: compressed_integers.read_int8,
    Layout.PACKED_INTEGERS: compressed_integers.read_packed,
    Layout.MXFP4: fp4.read_mxfp4,
    Layout.NVFP4: fp4.read_nvfp4,
    Layout.MODELOPT_NVFP4: fp4.read_modelopt_nvfp4,
    Layout.GPTQ: gptq_awq.read_gptq,
    Layout.GPTQ_V2: gptq_awq.read_gptq,
    Layout.AWQ: gptq_awq.read_awq,
}
_CODES = ("qweight", "weight_packed", "gate_up_proj_blocks", "down_proj_blocks")
# These mark a module as quantised even if its codes are missing, or its `weight` is of plain floats.
_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "scales")
# For activations and the KV cache, which the kernels keep in their own way.
_DROPPED = {"activation_scale", "input_scale_ub", "kv_scale", "prob_scale", "k_bias", "v_bias"} | {
    f"{value}_{part}"
    for value in ("input", "output", "q", "k", "v")
    for part in ("scale", "global_scale", "zero_point")
}


def replace_quantized(
    model_name: str, tensors: Mapping[str, torch.Tensor], schemes: Schemes | None
) -> dict[str, Stored]:
    """The tensors, with one matrix for those of each quantised module. Without `schemes`, there may be none."""
    if schemes is None:
        if name := next((name for name, tensor in tensors.items() if _holds_codes(name, tensor)), None):
            found = f"{name} of {model_name} holds {type_name(tensors[name].dtype)} codes"
            raise StartupError(f"{found}, but config.json has no quantization_config to say how they are read")
        return dict(tensors)
    rest = {name: tensor for name, tensor in tensors.items() if _leaf(name) not in _DROPPED}
    marks = [name for name, tensor in rest.items() if _holds_codes(name, tensor) or _leaf(name) in _SCALES]
    matrices: dict[str, Stored] = {}
    for path, mark in {name.rpartition(".")[0]: name for name in marks}.items():
        if (scheme := schemes.of(path)) is None:
            raise StartupError(f"{model_name} has {mark}, but its quantization_config does not quantise that module")
        module = Module(model_name, path, rest)
        if scheme.layout is Layout.MXFP4_EXPERTS:
            read = {f"{path}.{part}": matrix for part, matrix in fp4.read_mxfp4_experts(module).items()}
        else:
            read = {path: _READERS[scheme.layout](module, scheme)}
        matrices |= {f"{at}.weight": _checking_scales(model_name, at, matrix) for at, matrix in read.items()}
    _refuse_left_over(model_name, rest, matrices)
    return {**rest, **matrices}


def _checking_scales(model_name: str, path: str, matrix: QuantizedMatrix) -> QuantizedMatrix:
    """The same matrix, whose scales are checked as they are read. One that is not served may have any."""

    def read_rows(kept: range) -> Quantized:
        quantized = matrix.read_rows(kept)
        if not all(factor.values.float().isfinite().all() for factor in quantized.scales):
            raise StartupError(f"{model_name} is damaged: {path} has a scale that is not a finite number")
        return quantized

    return replace(matrix, read_rows=read_rows)


def _holds_codes(name: str, tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_floating_point() and tensor.dtype.itemsize > 1
    return _leaf(name) in _CODES or (_leaf(name) == "weight" and not is_plain)


def _refuse_left_over(model_name: str, rest: Mapping[str, torch.Tensor], matrices: Mapping[str, Stored]) -> None:
    """Refuses any other tensor of a quantised module than its bias, since it may change what the codes mean."""
    for name in rest:
        parts = name.split(".")
        for depth in range(1, len(parts)):
            if ".".join([*parts[:depth], "weight"]) in matrices and parts[depth:] != ["bias"]:
                raise StartupError(f"{model_name} has {name}, which is no part of that module's quantised format")


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
