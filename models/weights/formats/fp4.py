"""MXFP4 and NVFP4: two E2M1 codes to a byte, and a scale of one byte for every 32 or 16."""

from collections.abc import Sequence

import torch

from foredraft.models.weights.formats.module import FLOATS, POWERS_OF_TWO, Module
from foredraft.models.weights.formats.packed_codes import unpack_inputs
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.quantized import E2M1, WHOLE_ROW, Factor, Quantized
from foredraft.text.quantization_config import Scheme


def read_mxfp4(module: Module, scheme: Scheme) -> QuantizedMatrix:
    return _read(module, scheme, "weight_packed", POWERS_OF_TWO)


def read_nvfp4(module: Module, scheme: Scheme) -> QuantizedMatrix:
    """As compressed-tensors stores it, with a second scale for the whole matrix that divides."""
    whole = module.take("weight_global_scale", FLOATS, (1,), ())
    return _read(module, scheme, "weight_packed", [torch.float8_e4m3fn], Factor(whole, WHOLE_ROW, divides=True))


def read_modelopt_nvfp4(module: Module, scheme: Scheme) -> QuantizedMatrix:
    """The same bytes under other names, and the second scale multiplies."""
    whole = module.take("weight_scale_2", FLOATS, (), (1,))
    return _read(module, scheme, "weight", [torch.float8_e4m3fn], Factor(whole, WHOLE_ROW))


def _read(
    module: Module, scheme: Scheme, leaf: str, scale_types: Sequence[torch.dtype], whole: Factor | None = None
) -> QuantizedMatrix:
    packed = module.take(leaf, [torch.uint8])
    outputs, inputs = len(packed), 2 * packed.shape[1]
    scale = module.take_factor("weight_scale", scale_types, scheme, outputs, inputs)

    def read_rows(kept: range) -> Quantized:
        second = [whole._replace(values=whole.values.repeat(len(kept), 1))] if whole else []
        return Quantized(E2M1, unpack_inputs(packed[kept.start : kept.stop], 4, inputs), (scale(kept), *second))

    return QuantizedMatrix.of(read_rows, outputs, inputs)
