"""Shows the check at load how far the logits move when a router's near ties go the other way.

Rounding may rightly decide such a tie either way, and then that row differs by a whole expert, and later rows a little.
Whether that happens in transformers' own rounded pass is chance. So there it is made to happen.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# How close a tie must be, in standard deviations of the row's merits: about ten times what rounding moves them.
FLOAT32_REACH, ROUNDED_REACH = 1e-4, 0.1
_ROWS_PER_TIE = 16  # A wrong rule changes most rows. So few changed ones cannot hide it.


class NearTies(TorchFunctionMode):
    """While it is active, a router takes the runner-up for its last choice in the few rows where they are closest.

    That is in the batch's last text, of `length` rows, and only where the two lie within `reach`.
    """

    def __init__(self, length: int, reach: float) -> None:
        super().__init__()
        self._length, self._reach = length, reach

    def __torch_function__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_choice = function in (torch.topk, torch.Tensor.topk) and args[0].ndim == 2  # Of experts, or of their groups.
        if is_choice and result.indices.shape[1] < args[0].shape[1]:
            self._overturn(*(tensor[-self._length :] for tensor in (args[0], *result)))
        return result

    def _overturn(self, merits: torch.Tensor, values: torch.Tensor, chosen: torch.Tensor) -> None:
        """Edits `values` and `chosen`, which are the highest `merits` of each row and their columns, in any order."""
        last_places = values.argmin(1, keepdim=True)
        last, runner_up = chosen.gather(1, last_places), merits.scatter(1, chosen, -torch.inf).argmax(1, keepdim=True)
        scores = _standardized(merits)
        margins = (scores.gather(1, last) - scores.gather(1, runner_up))[:, 0]
        closest = margins.argsort()[: -(-len(merits) // _ROWS_PER_TIE)]
        rows = closest[margins[closest] < self._reach]
        chosen[rows, last_places[rows, 0]] = runner_up[rows, 0]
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
