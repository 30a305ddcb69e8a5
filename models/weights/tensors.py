"""A checkpoint's tensors, under the names by which a family asks for them."""

from collections.abc import Iterable, Mapping

import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.weights.adapter import Adapter
from foredraft.models.weights.low_rank import AdaptedMatrix
from foredraft.models.weights.matrix import FloatMatrix, Matrix
from foredraft.models.weights.names import (
    CHOICE_BIASES,
    EMBEDDINGS,
    GATES,
    HEAD,
    NOT_FOR_TEXT,
    TABLES,
    is_large,
    short_name,
)
from foredraft.models.weights.rounding import ROUNDINGS, rounded

_SERVED_TYPES = {torch.float32, torch.float16, torch.bfloat16}

Stored = torch.Tensor | Matrix  # A format's reader gives a `Matrix` for the tensors that make up a quantised one.


class Tensors:
    """Checks each tensor's shape as it is read, and knows which ones nobody has read.

    Every weight but a gate is rounded to `precision`, and the large matrices are served in `dtype`. Given a type, both
    are that. Given none, each is the narrowest that rounds nothing, so float32 norms and routers do not double the size
    of bfloat16 matrices.
    """

    def __init__(self, model_name: str, stored: Mapping[str, Stored], dtype: torch.dtype | None) -> None:
        self.model_name = model_name
        # Of two tensors with one short name, that with the longer full name is the model's, as in transformers.
        self._stored = {short_name(name): stored[name] for name in sorted(stored, key=len)}
        self._read: set[str] = set()
        self._skipped: list[str] = []  # Beginnings of names.
        # Those that have been read, as they are served, in pieces of rows.
        self._matrices: dict[str, list[Matrix]] = {}
        self._quantization: str | None = None
        self._adapter: Adapter | None = None
        plain = {name: tensor for name, tensor in self._stored.items() if isinstance(tensor, torch.Tensor)}
        self.is_quantized = len(plain) < len(self._stored)
        for_text = {name: tensor for name, tensor in plain.items() if not NOT_FOR_TEXT.search(name)}
        matrices = [tensor for name, tensor in for_text.items() if is_large(name, tensor.ndim)]
        floats = [t for t in stored.values() if isinstance(t, torch.Tensor) and t.dtype in _SERVED_TYPES]
        self.stored_dtype = _common_type(matrices)  # None if the matrices have none that can be served as it is.
        self.precision = dtype or _common_type(floats) or torch.float32
        # With only quantised matrices, the type is just that of a GPU's activations and cache.
        self.dtype = dtype or self.stored_dtype or (self.precision if matrices else torch.bfloat16)

    def quantize(self, quantization: str) -> None:
        """Has every matrix rounded as it is read, to one of `ROUNDINGS`."""
        if self.is_quantized:
            raise StartupError(f"quantization is {quantization!r}, but {self.model_name} is quantised already")
        self._quantization, self.is_quantized = quantization, True

    def adapt(self, adapter: Adapter, has_tied_tables: bool) -> None:
        """Has the weights read with the adapter merged in. Tied tables come apart if it changes only one."""
        embedding = next((name for name in EMBEDDINGS if name in self or adapter.changes(name)), EMBEDDINGS[0])
        tables = (embedding, HEAD)
        if has_tied_tables and any(map(adapter.changes, tables)):
            shared = self._stored.get(embedding, self._stored.get(HEAD))
            self._stored = {name: shared for name in tables if shared is not None} | self._stored
        adapter.check_names(self.model_name, {name: tensor.shape for name, tensor in self._stored.items()})
        self._stored |= adapter.replacements
        self._adapter = adapter

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    @property
    def has_experts(self) -> bool:
        return any(".experts." in name for name in self._read)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor as it is stored, or in float32 if an adapter adds to it."""
        tensor = self._with_update(name, self._take(name, shape))
        return tensor.dense() if isinstance(tensor, Matrix) else tensor

    def _with_update(self, name: str, stored: Stored) -> Stored:
        """The [outputs, inputs] weight plus the adapter's update, if there is one for it."""
        if not self._adapter or not (update := self._adapter.updates.get(name)):
            return stored
        self._adapter.check_shape(name, update.shape, stored.shape)
        return AdaptedMatrix(stored.dense() if isinstance(stored, Matrix) else stored, update, torch.float32)

    def matrix(self, name: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        """The matrix `name`, as it is served.

        A `transposed` one is stored as [inputs, outputs], unless it is quantised.
        """
        is_flipped = transposed and not isinstance(self._stored.get(name), Matrix)
        found = self._take(name, (inputs, outputs) if is_flipped else (outputs, inputs))
        if isinstance(found, Matrix):
            matrix = found.served_in(self.dtype)
        else:
            matrix = self.served(name, self._with_update(name, found.T if transposed else found))
        self._matrices[name] = [matrix]
        return matrix

    def matrix_with_gates(self, name: str, outputs: int, inputs: int, gates: int) -> list[Matrix]:
        """The pieces of a matrix whose last few rows are `gates`, which `quantize` leaves as they are."""
        matrix, others = self.matrix(name, outputs, inputs), outputs - gates
        if self._quantization and gates:
            unrounded = FloatMatrix(self.read(name, outputs, inputs)[others:], self.dtype)
            self._matrices[name] = [matrix.rows(range(others)), unrounded]
        return self._matrices[name]

    def halves(self, name: str, outputs: int, inputs: int) -> list[Matrix]:
        """The pieces of a matrix that is stored whole, or as its upper and lower half in `name.0` and `name.1`."""
        if f"{name}.0" not in self:
            return [self.matrix(name, outputs, inputs)]
        self._matrices[name] = [self.matrix(f"{name}.{half}", outputs // 2, inputs) for half in range(2)]
        return self._matrices[name]

    def served(self, name: str, stored: Stored) -> Matrix:
        """The matrix that is served for [outputs, inputs] floats of the tensor `name`.

        `quantize` leaves gates as they are, and rounds tables to no fewer than 8 bits.
        """
        is_gate = GATES.search(name)
        dtype = torch.float32 if is_gate and stored.dtype != self.dtype else self.dtype
        matrix = stored.served_in(dtype) if isinstance(stored, Matrix) else FloatMatrix(stored, dtype)
        if is_gate or not self._quantization:
            return matrix
        return rounded(matrix, ROUNDINGS["int8" if TABLES.search(name) else self._quantization])

    def precision_of(self, name: str) -> torch.dtype:
        """The type that a small tensor is rounded to. Gates and their biases never are."""
        return torch.float32 if GATES.search(name) or CHOICE_BIASES.search(name) else self.precision

    def skip(self, module: str) -> None:
        """Counts all that a module holds as read."""
        self._skipped.append(f"{module}.")

    def _take(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self._stored:
            raise StartupError(f"{self.model_name} lacks the weight {name}, which its config needs")
        if (tensor := self._stored[name]).shape != shape:
            found = f"{name} of {self.model_name} is {list(tensor.shape)}"
            raise StartupError(f"{found}, but its config needs {list(shape)}")
        self._read.add(name)
        return tensor

    def peek(self, full_name: str) -> Stored | None:
        """The stored tensor for a name of transformers', if there is one. It does not count as read."""
        name = short_name(full_name)
        return self._with_update(name, self._stored[name]) if name in self else None

    def peek_matrix(self, full_name: str) -> list[Matrix]:
        """The pieces of the matrix that was read under a name of transformers', if one was."""
        return self._matrices.get(short_name(full_name), [])

    @property
    def unread(self) -> list[str]:
        names = (name for name in self._stored.keys() - self._read if not NOT_FOR_TEXT.search(name))
        skipped = tuple(self._skipped)
        return sorted(name for name in names if not name.startswith(skipped) and not self._is_spare_bias(name))

    def _is_spare_bias(self, name: str) -> bool:
        """Some packers give every quantised matrix a bias, which is zero where the model has none."""
        module, _, kind = name.rpartition(".")
        bias, is_quantized = self._stored[name], isinstance(self._stored.get(f"{module}.weight"), Matrix)
        return kind == "bias" and is_quantized and isinstance(bias, torch.Tensor) and not bias.any()


def _common_type(tensors: Iterable[torch.Tensor]) -> torch.dtype | None:
    """The type of all these tensors, if they have the same one and it is served."""
    types = {tensor.dtype for tensor in tensors}
    return types.pop() if len(types) == 1 and types <= _SERVED_TYPES else None


class Weights:
    """A module of a checkpoint. Attributes and indexes lead into it: `w.layers[3].mlp` is `layers.3.mlp`."""

    __iter__ = None  # Python would otherwise iterate by index, and without end.

    def __init__(self, tensors: Tensors, path: str = "") -> None:
        self._tensors, self._path = tensors, path

    def __getattr__(self, name: str) -> "Weights":
        return self[name]

    def __getitem__(self, name: int | str) -> "Weights":
        return Weights(self._tensors, f"{self._path}.{name}" if self._path else str(name))

    def numbered(self, count: int) -> list["Weights"]:
        """The first `count` modules of a list, such as the layers."""
        return [self[index] for index in range(count)]

    def exists(self) -> bool:
        """Whether the checkpoint has a tensor at this very path."""
        return self._path in self._tensors

    def matrix(self, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        """The tensor at this path."""
        return self._tensors.matrix(self._path, outputs, inputs, transposed)

    def matrix_with_gates(self, outputs: int, inputs: int, gates: int) -> list[Matrix]:
        """The tensor at this path, in pieces of rows. The last `gates` rows are never rounded to fewer bits."""
        return self._tensors.matrix_with_gates(self._path, outputs, inputs, gates)

    def halves(self, outputs: int, inputs: int) -> list[Matrix]:
        """The tensor at this path, in two pieces of rows if its format has cut it."""
        return self._tensors.halves(self._path, outputs, inputs)

    def stack(
        self, count: int, outputs: int, inputs: int, transposed: bool = False, rows: slice = slice(None)
    ) -> list[Matrix]:
        """These `rows` of each of the `count` matrices that the tensor at this path holds. All are views into it."""
        stored = self._tensors.read(self._path, count, *((inputs, outputs) if transposed else (outputs, inputs)))
        return [self._tensors.served(self._path, matrix[rows]) for matrix in (stored.mT if transposed else stored)]

    def skip(self) -> None:
        """Says that this module, if the checkpoint has it, is left unread on purpose."""
        self._tensors.skip(self._path)

    def floats(self, *shape: int) -> torch.Tensor:
        """A float32 copy of the small tensor at this path, rounded to the model's precision."""
        precision = self._tensors.precision_of(self._path)
        return self._tensors.read(self._path, *shape).to(precision).to(torch.float32, copy=True)
