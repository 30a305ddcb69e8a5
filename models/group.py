"""The ranks that share one model, as the kernels see them."""

from typing import Protocol

import torch


class Group(Protocol):
    """Each rank holds some of the attention heads, of the MLP's units and of the head's outputs.

    All ranks run the same passes, and so make these calls in the same order. Each gets the very same bits back.
    """

    rank: int
    size: int

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        """The ranks' parts added up in the order of the ranks, so that a row's sum is independent of the batch."""

    def join(self, part: torch.Tensor) -> torch.Tensor:
        """The ranks' parts, which are of one shape, side by side along the last dimension."""
