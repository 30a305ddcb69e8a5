"""Tiny checkpoints in every quantised safetensors format: `save(name, folder)`, for a name in `WRITERS`.

A writer turns one matrix into a module's tensors, and gives the float32 weights that the format's library reads from
them. compressed-tensors and transformers do both. GPTQ and AWQ are packed here, and test_quantized_formats.py holds
that packing to words which their own packers wrote.
"""

import copy
import json
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support import tiny

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Writer(NamedTuple):
    config: dict  # quantization_config
    write: Callable  # From float32 weights to (tensors by their last names, weights as read back).


def save(name, folder, model=None):
    """Saves a tiny model with its layers' matrices quantised. Returns a float32 model of the weights as read back.

    Two ranks cut its MLP through a group of 64 or more inputs. `name` may also be a `Writer`.
    """
    writer = WRITERS[name] if isinstance(name, str) else name
    return save_mixed(writer.config, lambda path: writer if ".layers." in path else None, folder, model)


def save_mixed(config, writer_of, folder, model=None):
    """`writer_of` gives the writer for a module's path, or None."""
    model = copy.deepcopy(model) if model else tiny.model(intermediate_size=192)
    tiny.save(model, folder)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding) and (writer := writer_of(path)):
            parts, module.weight.data = writer.write(tensors.pop(f"{path}.weight").float())
            tensors |= {f"{path}.{leaf}": part.contiguous() for leaf, part in parts.items()}
    overwrite(folder, tensors, config)
    return model.float()


def save_experts(name, folder, model):
    """Saves a model with its gated experts one by one and quantised. Returns it with the weights as read back."""
    writer, model = WRITERS[name], copy.deepcopy(model)
    model.config.save_pretrained(folder)
    tensors = model.state_dict()
    for key in [key for key in tensors if ".experts." in key]:
        path, _, stack = key.rpartition(".")
        modules = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, matrix in enumerate(tensors.pop(key)):
            for module, rows in zip(modules, matrix.chunk(len(modules)), strict=True):
                parts, read_back = writer.write(rows.clone())
                rows.copy_(read_back)
                tensors |= {f"{path}.{expert}.{module}.{leaf}": part.contiguous() for leaf, part in parts.items()}
    overwrite(folder, tensors, writer.config)
    return model


def overwrite(folder, tensors, config):
    """Replaces the weights in `folder`, and adds `config` as the quantization_config."""
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))


def _extremes(weights, rows, inputs):
    """The least and the largest weight of each block."""
    padded = F.pad(weights, (0, -weights.shape[1] % inputs, 0, -len(weights) % rows))
    blocks = padded.unflatten(1, (-1, inputs)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def _shuffled(count):
    return torch.randperm(count, generator=torch.Generator().manual_seed(count))


def compressed(stored_as, scale_type=torch.bfloat16, preset=None, **settings):
    args = preset_name_to_scheme(preset, ["Linear"]).weights if preset else QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=stored_as)
    compressor = BaseCompressor.get_value_from_registry(stored_as)

    def write(weights):
        height = len(weights) if args.strategy == "tensor" else 1
        least, most = _extremes(weights, *args.block_structure or (height, args.group_size or weights.shape[1]))
        if args.strategy == "tensor":
            least, most = least[0], most[0]
        whole = generate_gparam(weights.min(), weights.max()) if args.strategy == "tensor_group" else None
        scale, zero = calculate_qparams(least, most, args, whole)
        state = {"weight": weights, "weight_scale": scale.to(scale_type).float(), "weight_zero_point": zero}
        parts = compressor.compress(state | ({} if whole is None else {"weight_global_scale": whole}), scheme)
        if "fp4" in stored_as:  # Its `decompress` would round these steps' result to bfloat16.
            levels = unpack_fp4_from_uint8(parts["weight_packed"], *weights.shape, dtype=torch.float32)
            scale = parts["weight_scale"] if preset == "NVFP4" else decompress_mx_scale(parts["weight_scale"])
            return parts, dequantize(levels, scale.float(), args=args, global_scale=whole)
        read_back = compressor.decompress(parts, scheme)["weight"]
        return parts | {"weight_scale": parts["weight_scale"].to(scale_type)}, read_back

    groups = {"group_0": scheme.model_dump(mode="json")}
    return Writer({"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}, write)


def _activation_ordered(plain):
    """As compressed-tensors wrote it until it dropped the option: codes in the inputs' order, and each one's group."""
    config = copy.deepcopy(plain.config)
    settings = config["config_groups"]["group_0"]["weights"]
    settings["actorder"] = "group"

    def write(weights):
        places = _shuffled(weights.shape[1])
        parts, read_back = plain.write(weights[:, places.argsort()])
        codes = unpack_from_int32(parts["weight_packed"], 4, weights.shape)[:, places]
        groups = (places // settings["group_size"]).int()
        return parts | {"weight_packed": pack_to_int32(codes, 4), "weight_g_idx": groups}, read_back[:, places]

    return Writer(config, write)


def _renamed(config, plain, **extra):
    """Another method that stores the same tensors, and `extra` ones."""

    def write(weights):
        parts, read_back = plain.write(weights)
        return parts | {leaf: torch.tensor(value) for leaf, value in extra.items()}, read_back

    return Writer(config, write)


def _fine_grained(**settings):
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))

    def write(weights):
        parts = Fp8Quantize(owner).convert({"module.weight": weights})
        codes, scale = parts["module.weight"], parts["module.weight_scale_inv"]
        return {"weight": codes, "weight_scale_inv": scale}, Fp8Dequantize(owner)._dequantize_one(
            codes, scale, torch.float32
        )

    return Writer(json.loads(owner.quantization_config.to_json_string(use_diff=False)), write)


def _modelopt_nvfp4(weights):
    parts, _ = WRITERS["nvfp4"].write(weights)
    packed, scale, whole = parts["weight_packed"], parts["weight_scale"], 1 / parts["weight_global_scale"][0]
    levels = unpack_fp4_from_uint8(packed, *weights.shape, dtype=torch.float32)
    parts = {"weight": packed, "weight_scale": scale, "weight_scale_2": whole, "input_scale": torch.tensor(0.5)}
    return parts, levels * (scale.float() * whole).repeat_interleave(16, 1)


def pack_words(codes, bits, order=None):
    """int32 words of neighbouring codes of a row, the first in the lowest bits unless `order` lists them."""
    runs = codes.long().unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (runs << torch.arange(0, 32, bits)).sum(2).int()


def pack_gptq(codes, zeros, bits, version):
    """From codes [outputs, inputs] and zero points [outputs, groups]."""
    less = pack_words(torch.ones(1, 32 // bits), bits) if version == "gptq" else 0
    return {"qweight": pack_words(codes, bits).T, "qzeros": pack_words(zeros.T, bits) - less}


def pack_awq(codes, zeros):
    return {"qweight": pack_words(codes.T, 4, AWQ_ORDER), "qzeros": pack_words(zeros.T, 4, AWQ_ORDER)}


def _round_to_nearest(weights, bits, group_size, symmetric=False, shuffled=False):
    """Codes, zero points, float16 scales, each input's group, and the weights that they stand for."""
    inputs, top = weights.shape[1], 2**bits - 1
    places, size = _shuffled(inputs) if shuffled else torch.arange(inputs), inputs if group_size < 0 else group_size
    least, most = _extremes(weights[:, places.argsort()], 1, size)
    scales = ((2 * most.maximum(-least) if symmetric else most - least) / top).half()
    zeros = torch.full_like(least, 2 ** (bits - 1)) if symmetric else (-least / scales).round().clamp(0, top)
    groups = places // size
    codes = (weights / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(bits, group_size, version="gptq", sym=False, desc_act=False):
    def write(weights):
        codes, zeros, scales, groups, read_back = _round_to_nearest(weights, bits, group_size, sym, desc_act)
        return pack_gptq(codes, zeros, bits, version) | {"scales": scales.T, "g_idx": groups.int()}, read_back

    settings = {"bits": bits, "group_size": group_size, "checkpoint_format": version, "sym": sym, "desc_act": desc_act}
    return Writer({"quant_method": "gptq"} | settings, write)


def _awq(weights):
    codes, zeros, scales, _, read_back = _round_to_nearest(weights, 4, 64)
    return pack_awq(codes, zeros) | {"scales": scales.T}, read_back


_fp8 = partial(compressed, "float-quantized", type="float")
_packed = partial(compressed, "pack-quantized")
_FP8_TENSOR, _FP8_ROW = _fp8(torch.float32, strategy="tensor"), _fp8(strategy="channel")
WRITERS = {
    "fp8-block": _fine_grained(weight_block_size=(16, 32)),
    "fp8-ue8m0": _fine_grained(weight_block_size=(32, 32), scale_fmt="ue8m0"),
    "fp8-tensor": _fine_grained(weight_block_size=None),
    "fp8-static": _renamed({"quant_method": "fp8", "activation_scheme": "static"}, _FP8_TENSOR, input_scale=0.5),
    "fbgemm-fp8": _renamed({"quant_method": "fbgemm_fp8"}, _FP8_ROW),
    "modelopt-fp8": _renamed({"quant_method": "modelopt", "quant_algo": "FP8"}, _FP8_TENSOR, k_scale=0.5),
    "modelopt-nvfp4": Writer({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _modelopt_nvfp4),
    "ct-fp8-tensor": _FP8_TENSOR,
    "ct-fp8-row": _FP8_ROW,
    "ct-fp8-block": _fp8(strategy="block", block_structure=[48, 128]),  # The last blocks are short.
    "w8a8": compressed("int-quantized", strategy="channel"),
    "w8a8-asymmetric": compressed("int-quantized", torch.float32, strategy="tensor", symmetric=False),
    "w4a16": _packed(num_bits=4, group_size=64),
    "w4a16-asymmetric": _packed(torch.float32, num_bits=4, group_size=32, symmetric=False),
    "w4a16-channel": _packed(torch.float16, num_bits=4, strategy="channel", symmetric=False),
    "w4a16-ordered": _activation_ordered(_packed(num_bits=4, group_size=32)),
    "w8a16": _packed(strategy="channel"),
    "w8a16-asymmetric": _packed(group_size=16, symmetric=False),
    "mxfp4": compressed("mxfp4-pack-quantized", torch.float32, "MXFP4"),
    "nvfp4": compressed("nvfp4-pack-quantized", torch.float32, "NVFP4"),
    "gptq": gptq(4, 128, sym=True),
    "gptq-ordered": gptq(4, 32, desc_act=True),
    "gptq-v2-channel": gptq(4, -1, "gptq_v2"),
    "gptq-8": gptq(8, 64),
    "gptq-v2-8-ordered": gptq(8, 32, "gptq_v2", sym=True, desc_act=True),
    "awq": Writer({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}, _awq),
}
