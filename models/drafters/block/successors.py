"""What a slot's candidates gain from the tokens before them in the block, which its pass did not know.

This runs on the host, slot by slot. Whatever depends only on the slot's hidden state is in the pass's `queries`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch


class Latent(Protocol):
    def __call__(self, before: torch.Tensor, queries: torch.Tensor, /) -> torch.Tensor:
        """[rank], from a row of each for every slot up to this one: its preceding token's vector, and its query."""


class Successors(NamedTuple):
    """A bias of low rank: a candidate's own vector times a latent one."""

    before: torch.Tensor  # [the target's vocabulary, rank]: each token as the one before a slot,
    after: torch.Tensor  # and as a candidate.
    latent: Latent

    def bias(self, candidates: np.ndarray, preceding: Sequence[int], queries: np.ndarray) -> np.ndarray:
        """What each candidate gains. `preceding` begins with the anchor, and has a token for each row of `queries`."""
        latent = self.latent(self.before[list(preceding)].float(), torch.from_numpy(queries))
        return (self.after[torch.from_numpy(candidates)].float() @ latent).numpy()


def selector(before: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """DFlash2's selector."""
    return before[-1] * queries[-1]


def markov(before: torch.Tensor, _queries: torch.Tensor) -> torch.Tensor:
    """DSpark's `vanilla` head."""
    return before[-1]


def gated_markov(weight: torch.Tensor, before: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """DSpark's `gated` head. `weight` is [rank, rank]: the columns of its projection that read the token."""
    return before[-1] * (queries[-1] + weight @ before[-1]).sigmoid()


def recurrent_markov(weight: torch.Tensor, before: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """DSpark's `rnn` head. `weight` is [3 × rank, 2 × rank]: the columns that read the state and the token."""
    state = torch.zeros_like(before[0])
    for token, query in zip(before, queries, strict=True):
        gate, candidate, output = (query + weight @ torch.cat([state, token])).chunk(3)
        state = torch.lerp(candidate.tanh(), state, gate.sigmoid())
    return output.tanh()
