"""The tensors of a model's safetensors files."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open

from foredraft.models.weights.tensors import Stored


def map_tensors(name: str, folder: Path, files: Sequence[Path]) -> dict[str, Stored]:
    """Maps the files of the model `name`, which stay mapped for as long as any view of a tensor lives."""
    stored: dict[str, Stored] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            stored |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    return stored
