"""The operations that a program is made of.

An operation also stands for its result: a matrix of [rows, width], with a row for each token of the pass. Others name
it among their `inputs`. The torch back end has the definition of each in code.

On the tuned back ends, every operation computes a row in one fixed order, whatever else is in the pass. That is shown
once for each operation, and then holds for every model.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from foredraft.decoding.batch import StateSizes
from foredraft.models.weights.matrix import Matrix

# The activations that the tuned kernels have, by transformers' names. Each is x * sigmoid(slope * x + curve * x ** 3).
_GELU = (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)
SLOPE_AND_CURVE = {"silu": (1.0, 0.0), "swish": (1.0, 0.0), "gelu_new": _GELU, "gelu_pytorch_tanh": _GELU}
# They also have these, of other forms: x, sigmoid(x), and max(x, 0) ** 2.
OTHER_ACTIVATIONS = ("linear", "sigmoid", "relu2")
L2_EPSILON = 1e-6  # Under the root, where the delta rule makes queries and keys unit vectors.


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
    values: bool = False  # Whether each head's value is normed too, with no weight.


class ScanHeads(NamedTuple):
    """The heads of one scan. Neighbouring value heads share one head of queries and keys."""

    keys: int
    values: int
    key_size: int
    value_size: int


class Expert(NamedTuple):
    """One small MLP."""

    up: tuple[Matrix, ...]  # Their rows, one under another, are [gate | up], or up alone if it is not gated.
    down: Matrix
    up_bias: torch.Tensor | None = None  # float32, as is the next.
    down_bias: torch.Tensor | None = None


class Clamp(NamedTuple):
    """gpt-oss's activation: g * sigmoid(slope * g) * (u + 1), with g = min(gate, limit), and u = up within ±limit."""

    slope: float
    limit: float


class Routing(NamedTuple):
    """How a row's experts are chosen and weighed."""

    top_k: int  # How many experts a row takes.
    sigmoid: bool = False  # An expert's score is the sigmoid of its logit. Else the scores are the logits' softmax.
    renormalize: bool = True  # The weights are the chosen scores over their sum, rather than those scores.
    scales: torch.Tensor | None = None  # float32 [experts]: a last factor of each one's weight.
    # The rest are for sigmoid scores only.
    bias: torch.Tensor | None = None  # float32 [experts]: added to the scores for choosing, but not for weighing.
    groups: int = 1  # Of neighbouring experts. A group is worth the sum of its best two, with their bias,
    kept_groups: int = 1  # and experts are chosen only from this many of the best groups.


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
    """The features that come with the batch, or zeros if it has none."""


@dataclass(frozen=True, eq=False)
class Norm(Operation):
    """RMS norm, or layer norm if it has a bias."""

    weight: torch.Tensor  # float32 [width]
    bias: torch.Tensor | None
    epsilon: float
    groups: int = 1  # So many equal runs of columns are each normed for themselves.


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
class Gate(Operation):
    """The first input times a function of the second, which is as wide, or has one column for the whole row."""

    function: str  # As in `Activate`.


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
    it only stores. If it `shares` the plane of an earlier attention, the input is the queries alone.
    """

    heads: Heads
    plane: int
    scale: float
    # float32 [position, cosine or sine, pairs]. Value i of a head turns with value i + pairs, and any past those stay.
    rope: torch.Tensor | None = None
    norms: HeadNorms | None = None
    window: int | None = None  # How many positions a row sees, its own included.
    causal: bool = True  # If not, a row sees as far ahead as it does back, up to its segment's horizon.
    cap: float | None = None  # A soft cap of the scaled scores.
    sinks: torch.Tensor | None = None  # float32 [query heads]: one more score in each softmax, which has no value.
    shares: bool = False


def narrowed(window: int | None, by: int) -> int | None:
    """An attention's window with `by` positions fewer. A row always sees itself, and no window stays none."""
    return window and max(window - by, 1)


@dataclass(frozen=True, eq=False)
class Route(Operation):
    """From a logit for each expert to [a row's experts, in rising order | their weights]. The lower wins a tie."""

    routing: Routing


@dataclass(frozen=True, eq=False)
class Experts(Operation):
    """The weighted sum of what a row's experts make of the first input, in the order of the second, a `Route`."""

    experts: tuple[Expert, ...] = field(repr=False)  # All of one shape.
    function: str | Clamp  # As in `Activate`.
    gated: bool

    @property
    def units(self) -> int:
        return self.experts[0].down.inputs


@dataclass(frozen=True, eq=False)
class Recurrent(Operation, ABC):
    """An operation that carries a float32 state from row to row, as each segment's `StateUse` says.

    It takes the very same step for a row of a prompt, for a draft and for an entry that it replays.
    """

    plane: int  # Its number among the program's recurrent operations.

    @property
    @abstractmethod
    def floats(self) -> StateSizes:
        """How many it keeps in one slot, and in one entry of the log."""


@dataclass(frozen=True, eq=False)
class Conv(Recurrent):
    """A causal convolution of each column for itself, and then an activation. Its state is the last few inputs."""

    weight: torch.Tensor  # float32 [taps, width]. The last tap is for the row itself, and the sum begins at the first.
    bias: torch.Tensor | None
    function: str  # As in `Activate`.

    @property
    def floats(self) -> StateSizes:
        return StateSizes((len(self.weight) - 1) * self.width, self.width)


@dataclass(frozen=True, eq=False)
class Scan(Recurrent):
    """Gated DeltaNet's or Mamba2's recurrence. Each value head has a state S of [key size, value size].

    The first input is [queries | keys | values], which Mamba2 calls C, B and x. The second has a raw time step for
    each value head, and under the delta rule then a raw strength for each. One step is

        dt = softplus(raw time step + step_bias), held within step_limits
        S *= exp(rate * dt)
        u = sigmoid(raw strength) * (v - Sᵀk) under the delta rule, and else dt * v
        S += k uᵀ
        result = Sᵀq + skip * v

    Under the delta rule q and k are first made unit vectors, and q is divided by sqrt(key size).
    """

    heads: ScanHeads
    delta_rule: bool
    rates: torch.Tensor  # float32 [value heads], as are the next two. They are negative: -exp(A_log).
    step_bias: torch.Tensor
    skip: torch.Tensor | None = None
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def floats(self) -> StateSizes:
        """An entry has the keys, the values and two numbers for each value head."""
        heads = self.heads
        return StateSizes(heads.key_size * self.width, heads.keys * heads.key_size + self.width + 2 * heads.values)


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
