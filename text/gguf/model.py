"""One GGUF model, which may be split over several files."""

import struct
from collections.abc import Callable
from typing import Any, BinaryIO

from foredraft.decoding.errors import StartupError
from foredraft.text.gguf.header import TensorInfo, read_header

REQUIRED: Any = object()


class GgufModel:
    """The metadata, which the first file holds, and the places of the tensors in all of them."""

    def __init__(self, name: str, files: list[str], open_file: Callable[[str], BinaryIO]) -> None:
        self.name, self.files, self._open = name, files, open_file
        self.tensors: dict[str, TensorInfo] = {}
        listed = 0
        for number, file in enumerate(files):
            with open_file(file) as stream:
                metadata, tensors = read_header(file, stream)
            if number == 0:
                self.metadata = metadata
            # Tools that merge the parts leave a count of 0.
            stated = metadata.get("split.no", 0), metadata.get("split.count") or 1
            if stated != (number, len(files)):
                cure = "the parts must keep their names, such as model-00001-of-00002.gguf"
                raise StartupError(f"{file} is not part {number + 1} of {len(files)} by its own header: {cure}")
            self.tensors |= tensors
            listed += len(tensors)
        if not listed == len(self.tensors) == self.get("split.tensors.count", int, listed):
            raise StartupError(f"{name} has tensors missing or repeated: its parts are not all of one model")

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """The value of `key`, which must be a `kind`. Without a `default`, it must be there."""
        if key not in self.metadata:
            if default is REQUIRED:
                raise StartupError(f"{self.name} lacks the key {key}, so it is damaged or not a language model")
            return default
        value = self.metadata[key]
        if not _is_a(kind, value):
            raise StartupError(f"{self.name} is damaged: its {key} is not of the type {kind.__name__}")
        return value

    def list_of(self, key: str, kind: type, default: Any = REQUIRED) -> list[Any]:
        """As `get`, for a list. All items of one have the same type."""
        values = self.get(key, list, default)
        if values and not _is_a(kind, values[0]):
            raise StartupError(f"{self.name} is damaged: its {key} is not a list of the type {kind.__name__}")
        return values

    def vector(self, name: str, length: int) -> list[float]:
        """The values of a small float32 tensor."""
        tensor = self.tensors.get(name)
        if not tensor or tensor.type.name != "F32" or tensor.shape != (length,):
            raise StartupError(f"{self.name} is damaged: its {name} is not {length} numbers in F32")
        with self._open(tensor.file) as stream:
            stream.seek(tensor.start)
            return list(struct.unpack(f"<{length}f", stream.read(tensor.end - tensor.start)))


def _is_a(kind: type, value: object) -> bool:
    return isinstance(value, (int, float) if kind is float else kind)
