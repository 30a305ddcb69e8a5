"""A mixture of experts, as the threads of a pass share it.

Each row makes a *visit* to each of its experts. The visits are sorted by expert, and each gets a row of its own in
the buffers between the two products. So an expert's weights are read once for all of its rows, or not at all.
"""

from typing import NamedTuple

import numpy as np

from foredraft.models.backends.cpu import linear
from foredraft.models.backends.cpu.quantized import product as quantized
from foredraft.models.backends.cpu.team import Member, share
from foredraft.models.jit import kernel


class ExpertProduct(NamedTuple):
    """Where one expert's matrix is, as a record. Those of a layer's experts follow each other."""

    is_quantized: bool
    entry: int  # In the table of its kind.


class Visits(NamedTuple):
    """The sorted visits of the layer that is running, in int64."""

    rows: np.ndarray  # [visits]: the row of each,
    experts: np.ndarray  # and its expert.
    places: np.ndarray  # [rows × top k]: the visit for each of a row's experts.
    starts: np.ndarray  # [experts + 1]: each one's first visit, and the end of the last one's.
    busy: np.ndarray  # [experts]: those that have any, and then -1.

    @classmethod
    def room(cls, visits: int, experts: int) -> "Visits":
        return cls(*(np.zeros(size, np.int64) for size in (visits, visits, visits, experts + 1, experts)))


@kernel
def sort_visits(v: Visits, routes: np.ndarray, top_k: int, experts: int) -> None:
    """Fills `v` from the result of a `Route`, by counting."""
    v.starts[: experts + 1] = 0
    for row in range(len(routes)):
        for choice in range(top_k):
            v.starts[int(routes[row, choice])] += 1
    v.busy[:experts] = -1
    busy = 0
    for expert in range(experts):  # For now, `starts` has the ends.
        if v.starts[expert]:
            v.busy[busy] = expert
            busy += 1
    for expert in range(experts):
        v.starts[expert + 1] += v.starts[expert]
    for row in range(len(routes) - 1, -1, -1):
        for choice in range(top_k):
            expert = int(routes[row, choice])
            v.starts[expert] -= 1
            visit = v.places[row * top_k + choice] = v.starts[expert]
            v.rows[visit], v.experts[visit] = row, expert


@kernel
def project_experts(
    member: Member,
    products: np.ndarray,
    linears: np.ndarray,
    quantized_linears: np.ndarray,
    v: Visits,
    x: np.ndarray,
    rounded: np.ndarray,
    out: np.ndarray,
) -> None:
    """Multiplies each visit's row of `x` by its expert's matrix. `products` has an `ExpertProduct` for each expert."""
    for visit in share(member, len(x)):
        expert = v.experts[visit]
        product, start, end = products[expert], v.starts[expert], v.starts[expert + 1]
        if product.is_quantized:
            quantized.round_input(quantized_linears[product.entry], x[start:end], rounded[start:end], visit - start)
        else:
            linear.round_input(linears[product.entry], x[start:end], rounded[start:end], visit - start)

    if products[0].is_quantized:
        size = quantized.weight_bytes(quantized_linears[products[0].entry])
    else:
        size = linear.weight_bytes(linears[products[0].entry])
    # A late thread may find `v` rewritten, so the number of tasks must not depend on it. The spare ones are empty.
    most_busy = min(len(products), len(x))
    parts = max(-(-size // linear.TASK_BYTES), -(-2 * member.threads // most_busy))
    for task in share(member, most_busy * parts):
        expert = v.busy[task // parts]
        if expert < 0:
            continue
        product, start, end = products[expert], v.starts[expert], v.starts[expert + 1]
        rows, room, results, part = x[start:end], rounded[start:end], out[start:end], task % parts
        if product.is_quantized:
            quantized.project_part(quantized_linears[product.entry], rows, room, results, part, parts)
        else:
            linear.project_part(linears[product.entry], rows, room, results, part, parts)


@kernel
def combine(out: np.ndarray, results: np.ndarray, places: np.ndarray, weights: np.ndarray) -> None:
    """out = the weighted sum of one row's results, which are those of the visits at `places`."""
    out[:] = 0
    for choice in range(weights.size):
        result, weight = results[places[choice]], weights[choice]
        for i in range(out.size):
            out[i] += weight * result[i]
