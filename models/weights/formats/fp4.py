"""MXFP4 and NVFP4: two E2M1 codes to a byte, and a scale of one byte for every 32 or 16."""

from collections.abc import Sequence

import torch

from foredraft.models.weights.formats.module import FLOATS, POWERS_OF_TWO, FactorOfRows, Module, factor_of_rows
from foredraft.models.weights.formats.packed_codes import unpack_inputs
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.quantized import E2M1, GROUP, WHOLE_ROW, Factor, Quantized
from foredraft.text.configs.quantization import Scheme


def read_mxfp4(module: Module, scheme: Scheme) -> QuantizedMatrix:
    return _read(module, scheme, "weight_packed", POWERS_OF_TWO)


def read_mxfp4_experts(module: Module) -> dict[str, QuantizedMatrix]:
    """gpt-oss's stacks of experts, as the matrices of experts that are stored one by one, such as `3.up_proj`.

    A stack has `_blocks` of [experts, outputs, groups, 16 bytes] and `_scales`. Rows of gate and up take turns.
    """
    every_row, even_rows, odd_rows = slice(None), slice(0, None, 2), slice(1, None, 2)
    stacks = {"gate_up_proj": {"gate_proj": even_rows, "up_proj": odd_rows}, "down_proj": {"down_proj": every_row}}
    matrices = {}
    for stack, parts in stacks.items():
        blocks = module.take(f"{stack}_blocks", [torch.uint8], dimensions=4)
        if blocks.shape[3] != GROUP // 2:
            raise module.error(f"{stack}_blocks", f"has groups of {blocks.shape[3]} bytes, but MXFP4's have 16")
        scales = module.take(f"{stack}_scales", POWERS_OF_TWO, tuple(blocks.shape[:3]))
        for expert, packed in enumerate(blocks.flatten(2)):
            for part, rows in parts.items():
                matrices[f"{expert}.{part}"] = _matrix(packed[rows], factor_of_rows(scales[expert, rows], GROUP))
    return matrices


def read_nvfp4(module: Module, scheme: Scheme) -> QuantizedMatrix:
    """NVFP4 as compressed-tensors stores it, with a second scale for the whole matrix that divides."""
    whole = module.take("weight_global_scale", FLOATS, (1,), ())
    return _read(module, scheme, "weight_packed", [torch.float8_e4m3fn], Factor(whole, WHOLE_ROW, divides=True))


def read_modelopt_nvfp4(module: Module, scheme: Scheme) -> QuantizedMatrix:
    """NVFP4 as ModelOpt stores it: the same bytes under other names, and the second scale multiplies."""
    whole = module.take("weight_scale_2", FLOATS, (), (1,))
    return _read(module, scheme, "weight", [torch.float8_e4m3fn], Factor(whole, WHOLE_ROW))


def _read(
    module: Module, scheme: Scheme, leaf: str, scale_types: Sequence[torch.dtype], whole: Factor | None = None
) -> QuantizedMatrix:
    packed = module.take(leaf, [torch.uint8])
    return _matrix(
        packed, module.take_factor("weight_scale", scale_types, scheme, len(packed), 2 * packed.shape[1]), whole
    )


def _matrix(packed: torch.Tensor, scale: FactorOfRows, whole: Factor | None = None) -> QuantizedMatrix:
    outputs, inputs = len(packed), 2 * packed.shape[1]

    def read_rows(kept: range) -> Quantized:
        second = [whole._replace(values=whole.values.repeat(len(kept), 1))] if whole else []
        return Quantized(E2M1, unpack_inputs(packed[kept.start : kept.stop], 4, inputs), (scale(kept), *second))

    return QuantizedMatrix.of(read_rows, outputs, inputs)
