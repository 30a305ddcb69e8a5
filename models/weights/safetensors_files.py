"""The tensors of a model's safetensors files."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from foredraft.models.weights.formats.quantized_modules import replace_quantized
from foredraft.models.weights.tensors import Stored
from foredraft.text.configs.quantization import read_schemes
from foredraft.text.repositories.folders import read_json, reading_weights


def map_tensors(name: str, folder: Path, files: Sequence[Path]) -> dict[str, Stored]:
    """Maps the files of the model `name`, which stay mapped for as long as any view of a tensor lives.

    The tensors of a quantised module become one matrix, `<module>.weight`.
    """
    stored: dict[str, torch.Tensor] = {}
    for path in files:
        if path.suffix == ".bin":  # Only an EAGLE-3 head may have one. torch runs none of its code in this mode.
            stored |= torch.load(path, "cpu", weights_only=True, mmap=True)
            continue
        with reading_weights(path), safe_open(path, "pt") as file:
            stored |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    return replace_quantized(name, stored, read_schemes(name, read_json(folder / "config.json")))
