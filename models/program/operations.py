"""The operations that a program is made of.

An operation also stands for its result: a matrix of [rows, width], with a row for each token of the pass. Others name
it among their `inputs`. The torch back end has the definition of each in code.

On the tuned back ends, every operation computes a row in one fixed order, whatever else is in the pass. That is shown
once for each operation, and then holds for every model.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from foredraft.models.weights.matrix import Matrix

# The activations that the tuned kernels have, by transformers' names. Each is x * sigmoid(slope * x + curve * x ** 3).
_GELU = (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)
SLOPE_AND_CURVE = {"silu": (1.0, 0.0), "swish": (1.0, 0.0), "gelu_new": _GELU, "gelu_pytorch_tanh": _GELU}


class Heads(NamedTuple):
    """The heads of one attention. Several query heads may share one head of keys and values."""

    queries: int
    kv: int
    size: int

    @classmethod
    def of(cls, config: Any) -> "Heads":
        queries = config.num_attention_heads
        kv = getattr(config, "num_key_value_heads", None) or queries
        return cls(queries, kv, getattr(config, "head_dim", None) or config.hidden_size // queries)


class HeadNorms(NamedTuple):
    """RMS norms of each head's query and key."""

    query: torch.Tensor  # float32 [head size]
    key: torch.Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class Operation:
    inputs: tuple["Operation", ...] = field(repr=False)
    width: int


@dataclass(frozen=True, eq=False)
class Embed(Operation):
    """The row of `table` for each token, or for each position."""

    table: Matrix
    by_position: bool = False


@dataclass(frozen=True, eq=False)
class Input(Operation):
    """The features that come with the batch."""


@dataclass(frozen=True, eq=False)
class Norm(Operation):
    """RMS norm, or layer norm if it has a bias."""

    weight: torch.Tensor  # float32 [width]
    bias: torch.Tensor | None
    epsilon: float


@dataclass(frozen=True, eq=False)
class Linear(Operation):
    """The products of one input with several matrices, side by side."""

    matrices: tuple[Matrix, ...]
    bias: torch.Tensor | None  # float32 [width]


@dataclass(frozen=True, eq=False)
class Activate(Operation):
    """An activation function. If it is gated, the input is [gate | up], and the result is function(gate) * up."""

    function: str  # transformers' name for it.
    gated: bool


@dataclass(frozen=True, eq=False)
class Add(Operation):
    """The sum of two inputs."""


@dataclass(frozen=True, eq=False)
class Scale(Operation):
    """The input times a constant for each column."""

    factors: torch.Tensor  # float32 [width]


@dataclass(frozen=True, eq=False)
class SoftCap(Operation):
    """cap * tanh(x / cap)."""

    cap: float


@dataclass(frozen=True, eq=False)
class Slice(Operation):
    """`width` columns of the input, from `start` on."""

    start: int


@dataclass(frozen=True, eq=False)
class Concat(Operation):
    """The inputs side by side."""


@dataclass(frozen=True, eq=False)
class Wanted(Operation):
    """The rows whose output the batch asks for. Every later operation computes only those."""


@dataclass(frozen=True, eq=False)
class Attention(Operation):
    """Stores each row's key and value in a plane of the KV cache, and attends to that plane.

    The input is [queries | keys | values]. Queries and keys are normed first, and then rotated. With no query heads
    it only stores.
    """

    heads: Heads
    plane: int
    scale: float
    # float32 [position, cosine or sine, pairs]. Value i of a head turns with value i + pairs, and any past those stay.
    rope: torch.Tensor | None = None
    norms: HeadNorms | None = None
    window: int | None = None  # How many positions a row sees, its own included.
    causal: bool = True  # If not, a row sees as far ahead as it does back, up to the end of its segment.
    cap: float | None = None  # A soft cap of the scaled scores.


def narrowed(window: int | None, by: int) -> int | None:
    """An attention's window with `by` positions fewer. A row always sees itself, and no window stays none."""
    return window and max(window - by, 1)


@dataclass(frozen=True, eq=False)
class SegmentConv(Operation):
    """Mixes each row with the few before it in its segment, column by column. It keeps nothing between passes.

    The weight of the row that lies `t` back is `base[t]` plus the second input, which is [taps × groups]: a row's own
    adjustment for each tap and each group of neighbouring columns.
    """

    base: torch.Tensor  # float32 [taps, width]


@dataclass(frozen=True, eq=False)
class TopK(Operation):
    """[the highest values | their columns], each half the width, highest first."""


@dataclass(frozen=True, eq=False)
class SumRanks(Operation):
    """The sum of all ranks' inputs, in the order of the ranks."""


@dataclass(frozen=True, eq=False)
class JoinRanks(Operation):
    """All ranks' inputs side by side, cut to `width`."""
