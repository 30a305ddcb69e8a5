"""A model's files: checked, identified, and read into a transformers model."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from foredraft.decoding.errors import StartupError
from foredraft.models.families import check_architecture, check_options
from foredraft.models.group import Group
from foredraft.text.hub import fetch

_STORED_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = fetch(name, weights=True)
        self._settings = json.loads((self.folder / "config.json").read_bytes())
        check_architecture(name, self._settings.get("model_type"))
        check_options(name, transformers.AutoConfig.from_pretrained(self.folder))

    def stored_dtype(self) -> str:
        """The narrowest type that rounds no weight. config.json is not asked: it can be wrong."""
        found = set()
        for path in self._weight_files():
            with safe_open(path, "pt") as tensors:
                found |= {tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118
        floats = found & _STORED_TYPES.keys()
        return _STORED_TYPES[floats.pop()] if len(floats) == 1 else "float32"

    def digest(self) -> str:
        """Covers the weights and the settings, wherever they are kept."""
        settings = {key: value for key, value in self._settings.items() if key != "transformers_version"}
        parts = [json.dumps(settings, sort_keys=True), *map(_sha256, self._weight_files())]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def read(self, dtype: str, group: Group | None = None) -> Any:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        auto_model: Any = transformers.AutoModelForCausalLM
        model, report = auto_model.from_pretrained(
            self.folder, dtype=getattr(torch, dtype), output_loading_info=True, ignore_mismatched_sizes=True
        )
        # transformers would fill these with random numbers and carry on.
        if missing := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise StartupError(f"{self.name} lacks {len(missing)} weights that its config needs, such as {missing[0]}")
        return model.eval().requires_grad_(False)

    def _weight_files(self) -> list[Path]:
        if (single := self.folder / "model.safetensors").exists():
            return [single]
        index = json.loads((self.folder / "model.safetensors.index.json").read_bytes())
        return [self.folder / name for name in sorted(set(index["weight_map"].values()))]


def _sha256(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # The hub's cache names large files by this very digest.
    with stored.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
