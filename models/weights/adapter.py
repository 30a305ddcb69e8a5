"""What a LoRA adapter changes in a model's weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from foredraft.decoding.errors import StartupError
from foredraft.models.weights.low_rank import LowRank
from foredraft.models.weights.names import NOT_FOR_TEXT, short_name
from foredraft.text.configs.lora import MERGE_IT, LoraSettings
from foredraft.text.repositories.adapters import CONFIG, WEIGHTS, fetch_adapter
from foredraft.text.repositories.folders import read_json, reading_weights

_FACTOR = re.compile(r"(?P<module>.+)\.(lora_[AB]\.weight|(?P<of_table>lora_embedding_[AB]))")


@dataclass(frozen=True)
class Adapter:
    """An adapter's changes, by each weight's short name. A weight in both mappings is first replaced."""

    name: str
    file: Path
    replacements: Mapping[str, torch.Tensor]  # Weights that were trained whole: `modules_to_save`, and biases.
    updates: Mapping[str, LowRank]  # [outputs, inputs], or for a table [tokens, width].

    @classmethod
    def read(cls, name: str) -> "Adapter":
        folder = fetch_adapter(name)
        settings, stored = LoraSettings(name, read_json(folder / CONFIG)), _read_tensors(name, folder / WEIGHTS)
        replacements, updates = {}, {}
        for key, tensor in stored.items():
            if factor := _FACTOR.fullmatch(key):
                module, is_table = factor["module"], bool(factor["of_table"])
                updates[short_name(f"{module}.weight")] = _read_update(name, stored, module, is_table, settings)
            elif "lora_" in key:
                raise StartupError(f"adapter {name!r} has the tensor {key}, which is not applied: {MERGE_IT}")
            else:
                replacements[short_name(key.replace(".base_layer.", "."))] = tensor
        return cls(name, folder / WEIGHTS, replacements, updates)

    def changes(self, weight: str) -> bool:
        return weight in self.replacements or weight in self.updates

    def check_names(self, model_name: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses to change a weight that the model lacks, or to replace one with another shape."""
        for weight in (*self.replacements, *self.updates):
            if weight not in shapes:
                raise StartupError(f"adapter {self.name!r} changes {weight}, which {model_name} does not have")
            if weight in self.replacements:
                self.check_shape(weight, self.replacements[weight].shape, shapes[weight])

    def check_shape(self, weight: str, found: tuple[int, ...], needed: tuple[int, ...]) -> None:
        if tuple(found) != tuple(needed):
            sizes = f"its {weight} is {list(found)}, and the model's is {list(needed)}"
            raise StartupError(f"adapter {self.name!r} is for another model, or a resized one: {sizes}")


def _read_tensors(name: str, file: Path) -> dict[str, torch.Tensor]:
    """The adapter's tensors by transformers' names, less those for images and sound."""
    with reading_weights(file):
        stored = {key.removeprefix("base_model.model."): tensor for key, tensor in load_file(file).items()}
    stored = {key: tensor for key, tensor in stored.items() if not NOT_FOR_TEXT.search(short_name(key))}
    if not stored:
        raise StartupError(f"adapter {name!r} has no weights for the text model, so it would change nothing")
    if broken := next((key for key, tensor in stored.items() if not tensor.isfinite().all()), None):
        raise StartupError(f"adapter {name!r} has values that are not finite in {broken}")
    return stored


def _read_update(
    name: str, stored: Mapping[str, torch.Tensor], module: str, is_table: bool, settings: LoraSettings
) -> LowRank:
    keys = [f"{module}.lora_embedding_{factor}" if is_table else f"{module}.lora_{factor}.weight" for factor in "AB"]
    if missing := [key for key in keys if key not in stored]:
        raise StartupError(f"adapter {name!r} lacks the tensor {missing[0]}")
    a, b = (stored[key] for key in keys)  # [rank, inputs] and [outputs, rank]. A table's inputs are the tokens.
    if a.ndim != 2 or b.ndim != 2:
        raise StartupError(f"adapter {name!r} changes {module}, which is no matrix: {MERGE_IT}")
    if not a.shape[0] == b.shape[1] == settings.rank(module) > 0:
        found = f"its factors are {list(b.shape)} and {list(a.shape)}"
        raise StartupError(f"adapter {name!r} gives {module} the rank {settings.rank(module)}, but {found}")
    return LowRank(a.T, b.T, settings.scale(module)) if is_table else LowRank(b, a, settings.scale(module))
