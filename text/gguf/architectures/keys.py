"""The metadata of a model's architecture, checked as it is read."""

from itertools import compress
from typing import Any

from foredraft.decoding.errors import StartupError
from foredraft.text.gguf.model import REQUIRED, GgufModel

Settings = dict[str, Any]

# Keys that change no logit where nothing reads them.
_HARMLESS = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context")


class Keys:
    """The keys of the model's architecture, without its name in front. Knows which ones nobody has read.

    Of the file's blocks, only the first `layers` are the model's. With `has_mtp`, others may follow that draft.
    """

    def __init__(self, model: GgufModel, architecture: str, has_mtp: bool) -> None:
        self.model, self._prefix = model, f"{architecture}."
        self._read: set[str] = set()
        self._ignored: tuple[str, ...] = _HARMLESS
        self._blocks = self.get("block_count", int)
        if not 0 < self._blocks <= len(model.tensors):
            raise StartupError(f"{model.name} has {self._blocks} layers, and {len(model.tensors)} tensors")
        self.layers: int = self._blocks - (self.get("nextn_predict_layers", int, 0) if has_mtp else 0)
        if not 0 < self.layers <= self._blocks:
            raise self.refusal("nextn_predict_layers")

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        self._read.add(key)
        return self.model.get(self._prefix + key, kind, default)

    def by_layer(self, key: str, default: Any = REQUIRED) -> list[int]:
        """A whole number for each layer. A file lists them, or gives one for all."""
        value = self.get(key, object, default)
        values = value if isinstance(value, list) else [value] * self._blocks
        if len(values) != self._blocks or not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.refusal(key)
        return values[: self.layers]

    def size(self, key: str, default: Any = REQUIRED, among: list[bool] | None = None) -> int:
        """A positive number that all layers share, or all that are switched on in `among`."""
        values = self.by_layer(key, default)
        distinct = set(values if among is None else compress(values, among))
        if len(distinct) != 1 or 0 in distinct:
            raise self.refusal(key)
        return distinct.pop()

    def pattern(self, key: str, period: int) -> list[bool]:
        """A switch for each layer. Unless the file lists them, the last of every `period` is off."""
        value = self.get(key, object, period)
        if isinstance(value, list):
            return list(map(bool, self.by_layer(key)))
        if not isinstance(value, int) or value <= 0:
            raise self.refusal(key)
        return [(layer + 1) % value != 0 for layer in range(self.layers)]

    def layers_with(self, tensor: str) -> list[bool]:
        """Which layers have that tensor. Biases and other options show in no key."""
        return [f"blk.{layer}.{tensor}" in self.model.tensors for layer in range(self.layers)]

    def has(self, tensor: str) -> bool:
        return any(self.layers_with(tensor))

    def require(self, key: str, value: object) -> None:
        """Refuses any other value, if the key is there."""
        if self.get(key, object, value) != value:
            raise self.refusal(key)

    def ignore(self, *beginnings: str) -> None:
        """Says that the keys which begin so change nothing in this model."""
        self._ignored += beginnings

    def refuse_unread(self) -> None:
        """Refuses a key that switches on something that no family computes."""
        for full_key, value in self.model.metadata.items():
            key = full_key.removeprefix(self._prefix)
            if key != full_key and value and key not in self._read and not key.startswith(self._ignored):
                raise self.refusal(key)

    def refusal(self, key: str) -> StartupError:
        setting = f"{self._prefix + key!r} to {self.model.metadata.get(self._prefix + key)!r:.60}"
        return StartupError(f"{self.model.name} sets {setting}, which is not supported")
