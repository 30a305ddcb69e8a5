"""The tensors of one quantised module of a safetensors file, checked as a reader takes them."""

from collections.abc import Callable, Sequence

import torch

from foredraft.decoding.errors import StartupError
from foredraft.models.weights.names import type_name
from foredraft.models.weights.quantized import WHOLE_ROW, Factor
from foredraft.text.configs.quantization import Scheme

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
POWERS_OF_TWO = (torch.uint8, torch.float8_e8m0fnu)  # The same bytes under two names.

FactorOfRows = Callable[[range], Factor]


class Module:
    """One quantised module. Takes tensors out of `tensors`, so that what no reader wants is left there."""

    def __init__(self, model_name: str, path: str, tensors: dict[str, torch.Tensor]) -> None:
        self._model_name, self._path, self._tensors = model_name, path, tensors

    def __contains__(self, leaf: str) -> bool:
        return f"{self._path}.{leaf}" in self._tensors

    def type_of(self, leaf: str) -> torch.dtype | None:
        return self._tensors[f"{self._path}.{leaf}"].dtype if leaf in self else None

    def take(
        self, leaf: str, types: Sequence[torch.dtype], *shapes: tuple[int, ...], dimensions: int = 2
    ) -> torch.Tensor:
        """The tensor, which must have one of these `types`, and one of these `shapes` or else so many `dimensions`."""
        if leaf not in self:
            raise StartupError(f"{self._model_name} lacks {self._path}.{leaf}, which its quantization_config needs")
        tensor = self._tensors.pop(f"{self._path}.{leaf}")
        if tensor.dtype not in types:
            needed = " or ".join(map(type_name, types))
            raise self.error(leaf, f"is {type_name(tensor.dtype)}, but its format needs {needed}")
        if not (tensor.shape in shapes if shapes else tensor.ndim == dimensions and tensor.numel()):
            any_shape = "a matrix" if dimensions == 2 else f"{dimensions} dimensions"
            needed = str(list(shapes[0])) if shapes else any_shape
            raise self.error(leaf, f"is {list(tensor.shape)}, but its format needs {needed}")
        return tensor

    def take_factor(
        self, leaf: str, types: Sequence[torch.dtype], scheme: Scheme, outputs: int, inputs: int
    ) -> FactorOfRows:
        """A number for each of the scheme's groups or blocks. If it has none, for each row or for the whole matrix."""
        if scheme.group_size:
            grid = self.take(leaf, types, (count_of(outputs, scheme.block_rows), count_of(inputs, scheme.group_size)))
            return factor_of_rows(grid, scheme.group_size, scheme.block_rows)
        column = self.take(leaf, types, (outputs, 1), (outputs,), (1, 1), (1,), ()).reshape(-1, 1)
        return factor_of_rows(column.expand(outputs, 1), WHOLE_ROW)

    def error(self, leaf: str, problem: str) -> StartupError:
        return StartupError(f"{self._path}.{leaf} of {self._model_name} {problem}")


def factor_of_rows(grid: torch.Tensor, span: int, block_rows: int = 1) -> FactorOfRows:
    """What reads the factor of some rows. `grid` has one number for each `block_rows` rows and `span` inputs."""
    values = grid.view(torch.float8_e8m0fnu) if grid.dtype == torch.uint8 else grid

    def read(kept: range) -> Factor:
        if block_rows == 1:
            return Factor(values[kept.start : kept.stop].clone(memory_format=torch.contiguous_format), span)
        return Factor(values.index_select(0, torch.arange(kept.start, kept.start + len(kept)) // block_rows), span)

    return read


def count_of(total: int, size: int) -> int:
    """How many parts of `size` hold `total`. The last may be short."""
    return -(-total // size)
