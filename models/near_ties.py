"""Shows the check at load how far the logits move when a router's near ties go the other way.

Rounding may rightly decide such a tie either way, and then that row differs by a whole expert, and later rows a little.
Whether that happens in transformers' own rounded pass is chance. So there it is made to happen.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

# How close a tie must be, in standard deviations of the row's merits: about ten times what rounding moves them.
FLOAT32_REACH, ROUNDED_REACH = 1e-4, 0.1
_ROWS_PER_TIE = 16  # A wrong rule changes most rows. So few changed ones cannot hide it.


class NearTies(TorchFunctionMode):
    """Has routers choose as ever for an exact copy of a text, and overturns their near ties for a rounded copy.

    In the few rows where the exact copy's last choice is closest to its runner-up, and within `reach`, the rounded copy
    gets that runner-up. The exact copy comes first: in the same batch, or in a pass of its own.
    """

    def __init__(self, length: int, reach: float) -> None:
        super().__init__()
        self._length, self._reach = length, reach
        self._exact_merits: deque[torch.Tensor] = deque()  # One for each choice that the rounded copy has yet to make.
        self._has_exact = self._has_rounded = False

    def for_pass(self, has_exact: bool, has_rounded: bool) -> Self:
        """Says which copies the next pass has."""
        self._has_exact, self._has_rounded = has_exact, has_rounded
        return self

    def __torch_function__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_choice = function in (torch.topk, torch.Tensor.topk) and args[0].ndim == 2  # Of experts, or of their groups.
        if is_choice and result.indices.shape[1] < args[0].shape[1]:
            if self._has_exact:
                self._exact_merits.append(args[0][: self._length].clone())
            if self._has_rounded:
                self._overturn(*(tensor[-self._length :] for tensor in (args[0], *result)))
        return result

    def _overturn(self, merits: torch.Tensor, values: torch.Tensor, chosen: torch.Tensor) -> None:
        """Edits `values` and `chosen`, which are the highest `merits` of each row and their columns."""
        exact, count = self._exact_merits.popleft(), chosen.shape[1]
        best = exact.topk(count + 1).indices
        last, runner_up = _standardized(exact).gather(1, best[:, -2:]).unbind(1)
        margins = last - runner_up
        closest = margins.argsort()[: -(-self._length // _ROWS_PER_TIE)]
        rows = closest[margins[closest] < self._reach]
        chosen[rows] = best[rows][:, [*range(count - 1), count]]
        values[rows] = merits[rows].gather(1, chosen[rows])


def _standardized(merits: torch.Tensor) -> torch.Tensor:
    """Each row over its standard deviation, with NaN for a masked expert.

    A softmax is undone first: rounding moves all its logits alike, but its small results much less than the large.
    """
    merits = merits.float()
    if (merits >= 0).all() and ((merits.sum(1) - 1).abs() < 0.01).all():
        merits = merits.log()
    merits = merits.masked_fill(merits.isinf(), torch.nan)
    return merits / (merits - merits.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
