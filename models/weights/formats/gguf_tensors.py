"""The tensors of a GGUF model under transformers' names, with the converter's changes undone."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.weights.formats.gguf_changes import Layer, MisfitError, undo_changes
from foredraft.models.weights.formats.gguf_names import NAMES
from foredraft.models.weights.formats.gguf_packed import Packed
from foredraft.models.weights.tensors import Stored
from foredraft.text.gguf.architectures.keys import Settings
from foredraft.text.gguf.architectures.rope import ROPE_TENSORS
from foredraft.text.gguf.header import TensorInfo
from foredraft.text.gguf.model import GgufModel

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IN_LAYER = re.compile(r"blk\.(0|[1-9][0-9]*)\.(.+)")


def map_gguf_tensors(model: GgufModel, settings: Settings) -> dict[str, Stored]:
    """Maps the model's files. Only floats whose order or values the converter has changed are read at once.

    A stack of experts becomes a matrix for each. A tensor that transformers has no name for stays unread.
    """
    names, mtp_layers = NAMES[model.get("general.architecture", str)], _mtp_layers(model)
    layers = {number: layer for number, layer in _layers(model).items() if number not in mtp_layers}
    return _restored(model, settings, layers, names.original)


def map_gguf_mtp(model: GgufModel, settings: Settings) -> dict[str, Stored]:
    """As `map_gguf_tensors`, for the first MTP layer and what lies outside the layers."""
    names, kept = NAMES[model.get("general.architecture", str)], (None, *_mtp_layers(model)[:1])
    layers = {number: layer for number, layer in _layers(model).items() if number in kept}
    return _restored(model, settings, layers, names.original_in_mtp)


def _mtp_layers(model: GgufModel) -> range:
    architecture = model.get("general.architecture", str)
    blocks = model.get(f"{architecture}.block_count", int)
    return range(blocks - model.get(f"{architecture}.nextn_predict_layers", int, 0), blocks)


def _restored(
    model: GgufModel, settings: Settings, layers: dict[int | None, Layer], rename: Callable[[str, int | None], str]
) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for number, layer in layers.items():
        try:
            undo_changes(layer, model.get("general.architecture", str), settings)
        except MisfitError as error:
            raise StartupError(f"{model.name} is damaged: blk.{number}.{error}") from None
        for name, tensor in layer.items():
            original = rename(name, number)
            if "{}" in original and len(tensor.shape) == 3:
                stored |= {original.format(expert): _served(tensor[expert]) for expert in range(tensor.shape[0])}
            else:
                stored[original] = _served(tensor)
    return stored


def _layers(model: GgufModel) -> dict[int | None, Layer]:
    """The weights by the number of their layer, and under None those outside the layers."""
    mapped = {file: torch.from_file(file, size=Path(file).stat().st_size, dtype=torch.uint8) for file in model.files}
    layers: dict[int | None, Layer] = defaultdict(dict)
    for name, info in model.tensors.items():
        if name not in ROPE_TENSORS:
            number, rest = (int(found[1]), found[2]) if (found := _IN_LAYER.fullmatch(name)) else (None, name)
            layers[number][rest] = _view(name, info, mapped[info.file][info.start : info.end])
    return layers


def _view(name: str, info: TensorInfo, data: torch.Tensor) -> torch.Tensor | Packed:
    """The tensor in the bytes `data`."""
    if not (dtype := _FLOAT_TYPES.get(info.type.name)):
        return Packed.of(name, info, data)
    floats = data.view(dtype).view(info.shape)
    # Some downloaders make a file of the full size first. Every layer has a norm, so a hole of that size shows.
    if name.endswith("norm.weight") and not floats.any():
        raise StartupError(f"{info.file} is damaged, or its download has not finished: {name} is all zeros")
    return floats


def _served(tensor: torch.Tensor | Packed) -> Stored:
    return tensor.matrix() if isinstance(tensor, Packed) else tensor
