"""A model's files, in safetensors or GGUF: mapped, and identified by a digest."""

import hashlib
import json
import re
from pathlib import Path

import torch

from foredraft.models.group import Group
from foredraft.models.weights.adapter import Adapter
from foredraft.models.weights.formats.gguf_tensors import map_gguf_mtp, map_gguf_tensors
from foredraft.models.weights.safetensors_files import map_tensors
from foredraft.models.weights.tensors import Tensors
from foredraft.text.gguf.config import read_settings
from foredraft.text.gguf.sources import fetch_gguf
from foredraft.text.hub import check_adapter, fetch
from foredraft.text.repositories.folders import files_with_mtp, read_json, tensor_names, weight_files
from foredraft.text.repositories.names import is_gguf, split_adapter


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        base, adapter = split_adapter(name)
        if adapter is not None:
            check_adapter(base, adapter)
        self.adapter = None if adapter is None else Adapter.read(adapter)  # Whoever loads the target applies it.
        self.is_gguf = is_gguf(name)
        if self.is_gguf:
            self._gguf = fetch_gguf(name)
            self._files = list(map(Path, self._gguf.files))
            self.folder = self._files[0].parent  # What else it holds is no part of the model.
            self.settings = read_settings(self._gguf)
        else:
            self.folder = fetch(name, weights=True)
            self.settings = read_json(self.folder / "config.json")
            self._files = weight_files(self.folder)

    def tensors(self, dtype: torch.dtype | None = None) -> Tensors:
        """Maps the files, which stay mapped for as long as any view of a tensor lives.

        With no `dtype`, no weight is rounded. config.json is not asked: it can be wrong.
        """
        if self.is_gguf:
            return Tensors(self.name, map_gguf_tensors(self._gguf, self.settings), dtype)
        return Tensors(self.name, map_tensors(self.name, self.folder, self._files), dtype)

    def mtp_tensors(self) -> Tensors:
        """As `tensors`, for the MTP head and the model's tables. Others may come along."""
        if self.is_gguf:
            return Tensors(self.name, map_gguf_mtp(self._gguf, self.settings), None)
        return Tensors(self.name, map_tensors(self.name, self.folder, files_with_mtp(self.folder)), None)

    def tensor_names(self) -> list[str]:
        """As the files spell them."""
        return list(self._gguf.tensors) if self.is_gguf else tensor_names(self.folder)

    def digest(self, group: Group | None = None) -> str:
        """A hash of the weights, the settings and the adapter, wherever they are kept.

        All ranks of a `group` call this at once, and divide the work.
        """
        beside_weights = {} if self.is_gguf else self.settings  # A GGUF file holds its own.
        settings = {key: value for key, value in beside_weights.items() if key != "transformers_version"}
        weights = _sha256_together(self._files, group) if group else map(_sha256, self._files)
        parts = [json.dumps(settings, sort_keys=True), *weights]
        if self.adapter:
            scales = sorted((name, update.scale) for name, update in self.adapter.updates.items())
            parts += [_sha256(self.adapter.file), repr(scales)]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _sha256_together(files: list[Path], group: Group) -> list[str]:
    """Each file is hashed by one rank, and the others add zeros to its digest."""
    digests = torch.zeros(len(files), hashlib.sha256().digest_size)
    for index in range(group.rank, len(files), group.size):
        digests[index] = torch.tensor(list(bytes.fromhex(_sha256(files[index]))))
    return [bytes(digest).hex() for digest in group.sum(digests).int().tolist()]


def _sha256(path: Path) -> str:
    """A file's digest, which is not computed if the hub's cache has it.

    There a snapshot's file links to `blobs/<sha256>`. That may link on to a store for all models, whose names are
    Xet's hashes and of no use here.
    """
    link = path
    while link.is_symlink():
        link = link.parent / link.readlink()
        if link.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", link.name):
            return link.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
