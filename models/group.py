"""The ranks that share one model, as the kernels see them."""

from abc import ABC, abstractmethod

import torch

_PROBLEM_BYTES = 400


class Group(ABC):
    """The ranks, as one of them sees them.

    Each rank holds some of the attention heads, of the MLP's units and of the head's outputs. All ranks run the same
    passes, and so make these calls in the same order. Each gets the very same bits back.
    """

    rank: int
    size: int

    @abstractmethod
    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """The ranks' parts, which are of one shape and type, as a new [rank, *that shape]."""

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        """The ranks' parts added up in the order of the ranks, so that a row's sum is independent of the batch.

        An all-reduce would pick its order by the message's size and by a value's place in it.
        """
        first, *others = self.gather(part)
        total = first.float()
        for other in others:
            total += other
        return total.to(part.dtype)

    def join(self, part: torch.Tensor) -> torch.Tensor:
        """The ranks' parts side by side along the last dimension."""
        return torch.cat(tuple(self.gather(part)), -1)


def first_problem(problem: str | None, group: Group | None) -> str | None:
    """The problem of the lowest rank that has one. It travels in the host's memory, so it needs no working GPU."""
    if not group:
        return problem
    own = (problem or "").encode()[:_PROBLEM_BYTES].ljust(_PROBLEM_BYTES)
    everyone = group.gather(torch.tensor(list(own), dtype=torch.uint8))
    texts = (bytes(row).decode(errors="ignore").rstrip() for row in everyone.tolist())
    return next((f"{text} on rank {rank}" for rank, text in enumerate(texts) if text), None)
