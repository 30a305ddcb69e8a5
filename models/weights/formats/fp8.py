"""FP8: a `weight` of e4m3, with a scale for the matrix, each row, each group or each block."""

import torch

from foredraft.models.weights.formats.module import FLOATS, POWERS_OF_TWO, Module
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.quantized import E4M3, Quantized
from foredraft.text.configs.quantization import Scheme


def read_fp8(module: Module, scheme: Scheme) -> QuantizedMatrix:
    codes = module.take("weight", [torch.float8_e4m3fn]).view(torch.uint8)
    leaf = "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"  # Both multiply.
    scale = module.take_factor(leaf, FLOATS + POWERS_OF_TWO, scheme, *codes.shape)
    return QuantizedMatrix.of(lambda kept: Quantized(E4M3, codes[kept.start : kept.stop], (scale(kept),)), *codes.shape)
