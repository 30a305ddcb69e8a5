"""A block drafter's files, together with the parts of the target that it borrows."""

from functools import cached_property
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

from foredraft.decoding.errors import StartupError
from foredraft.models.drafters.block.config import check_fit, read_config
from foredraft.text.hub import fetch, read_json, weight_files

# Stored by some trainers, but either the target's own or not needed to draft.
_SPARE = {"embed_tokens.weight", "lm_head.weight", "verifier_lm_head.weight", "verifier_norm.weight", "t2d", "d2t"}


class _Tensors:
    """Reads one at a time, so that a part of a large model costs only its own memory."""

    def __init__(self, folder: Path) -> None:
        self.paths: dict[str, Path] = {}
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                self.paths |= dict.fromkeys(file.keys(), path)

    def __getitem__(self, key: str) -> torch.Tensor:
        with safe_open(self.paths[key], "pt") as file:
            return file.get_tensor(key).clone()


class BlockCheckpoint:
    def __init__(self, name: str, target: str) -> None:
        self.name = name
        folder, self._target_folder = fetch(name, weights=True), fetch(target, weights=True)
        self.config = read_config(name, read_json(folder / "config.json"))
        self._target_config = transformers.AutoConfig.from_pretrained(self._target_folder)
        check_fit(name, self.config, self._target_config)
        self._own = _Tensors(folder)
        self._unread = self._own.paths.keys() - _SPARE

    def read(self, key: str, *shape: int) -> torch.Tensor:
        # The two formats differ in whether a codebook is a module or a bare parameter.
        stored = key if key in self._own.paths else key.removesuffix(".weight")
        if stored not in self._own.paths:
            raise StartupError(f"{self.name} lacks the weight {key}, which its config needs")
        if (tensor := self._own[stored]).shape != shape:
            raise StartupError(f"{key} of {self.name} is {list(tensor.shape)}, but its config needs {list(shape)}")
        self._unread.discard(stored)
        return tensor

    def check_all_read(self) -> None:
        """A variant with parts that we do not compute would load, and then draft badly for no visible reason."""
        if unread := sorted(self._unread - {"fc.weight"}):
            raise StartupError(f"{self.name} has {len(unread)} weights that are not supported, such as {unread[0]}")

    def projection(self) -> torch.Tensor:
        """From the outputs of the tapped layers, side by side, to one feature. It runs on the target's side."""
        width = self.config.layer.hidden_size
        return self.read("fc.weight", width, len(self.config.taps) * width)

    def head_norms(self, kind: str) -> list[torch.Tensor]:
        """Each layer's norm of its queries ("q") or keys ("k")."""
        shape = self.config.shape
        return [self.read(f"layers.{i}.self_attn.{kind}_norm.weight", shape.head_size) for i in range(shape.layers)]

    @cached_property
    def embedding(self) -> torch.Tensor:
        return self._of_target("embed_tokens.weight", "wte.weight")

    def head(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Its weights, and the target's id for each of its outputs."""
        layer, size = self.config.layer, self.config.draft_vocab_size
        if size != layer.vocab_size:
            return self.read("lm_head.weight", size, layer.hidden_size), torch.arange(size) + self.read("d2t", size)
        tied = self._target_config.tie_word_embeddings
        return self.embedding if tied else self._of_target("lm_head.weight"), torch.arange(size)

    def _of_target(self, *endings: str) -> torch.Tensor:
        tensors = _Tensors(self._target_folder)
        if (key := next((key for key in tensors.paths if key.endswith(endings)), None)) is None:
            raise StartupError(f"the target has no {endings[0]} for the block drafter {self.name} to borrow")
        return tensors[key]
