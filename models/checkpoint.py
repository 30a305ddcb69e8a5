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
from foredraft.models.ranks.shard import Shard
from foredraft.models.ranks.split import check_divisible
from foredraft.text.hub import fetch, read_json, weight_files

_STORED_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = fetch(name, weights=True)
        self._settings = read_json(self.folder / "config.json")
        check_architecture(name, self._settings.get("model_type"))
        self._config = transformers.AutoConfig.from_pretrained(self.folder)
        check_options(name, self._config)
        self._files = weight_files(self.folder)
        self._group: Group | None = None  # The ranks that it was read for.

    def stored_dtype(self) -> str:
        """The narrowest type that rounds no weight. config.json is not asked: it can be wrong."""
        found = set()
        for path in self._files:
            with safe_open(path, "pt") as tensors:
                found |= {tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118
        floats = found & _STORED_TYPES.keys()
        return _STORED_TYPES[floats.pop()] if len(floats) == 1 else "float32"

    def digest(self) -> str:
        """Covers the weights and the settings, wherever they are kept.

        Once the model has been read for a group, all of its ranks call this at once, and divide the work.
        """
        settings = {key: value for key, value in self._settings.items() if key != "transformers_version"}
        weights = _sha256_together(self._files, self._group) if self._group else map(_sha256, self._files)
        parts = [json.dumps(settings, sort_keys=True), *weights]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def read(self, dtype: str, group: Group | None = None) -> Any:
        """With a `group`, this rank's shard: a smaller model, whose forward pass calls the group."""
        self._group = group
        if group is None:
            return self._build(transformers.AutoModelForCausalLM, self.folder, dtype)
        check_divisible(self.name, self._config, group.size)
        shard = Shard(self._config, self._files, getattr(torch, dtype), group)
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self._config)]
        model = self._build(model_class, None, dtype, config=shard.config, state_dict=shard.read_weights())
        shard.complete(model)
        return model

    def _build(self, model_class: Any, folder: Path | None, dtype: str, **contents: Any) -> Any:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model, report = model_class.from_pretrained(
            folder, dtype=getattr(torch, dtype), output_loading_info=True, ignore_mismatched_sizes=True, **contents
        )
        # transformers would fill these with random numbers and carry on.
        if missing := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise StartupError(f"{self.name} lacks {len(missing)} weights that its config needs, such as {missing[0]}")
        return model.eval().requires_grad_(False)


def _sha256_together(files: list[Path], group: Group) -> list[str]:
    """Each file is hashed by one rank, and the others add zeros to its digest."""
    digests = torch.zeros(len(files), hashlib.sha256().digest_size)
    for index in range(group.rank, len(files), group.size):
        digests[index] = torch.tensor(list(bytes.fromhex(_sha256(files[index]))))
    return [bytes(digest).hex() for digest in group.sum(digests).int().tolist()]


def _sha256(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # The hub's cache names large files by this very digest.
    with stored.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
