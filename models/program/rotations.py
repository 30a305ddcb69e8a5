"""What a table of rotary position embeddings is computed from."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from foredraft.models.weights.exact import correctly_rounded

_POSITIONS_AT_ONCE = 4096  # So that the temporaries stay small.


class Rotations(NamedTuple):
    frequencies: torch.Tensor  # float32 [pairs]
    gain: float
    portable: bool  # Whether sines and cosines are correctly rounded. Else they are those of torch's math library.

    def table(self, positions: int) -> torch.Tensor:
        """float32 [position, cosine or sine, pairs]."""
        return torch.cat(list(self.pieces(positions)))

    def pieces(self, positions: int) -> Iterator[torch.Tensor]:
        """The table, a few positions at a time."""
        for some in torch.arange(positions).split(_POSITIONS_AT_ONCE):
            angles, functions = some.float()[:, None] * self.frequencies, (torch.cos, torch.sin)
            halves = [correctly_rounded(each, angles) if self.portable else each(angles) for each in functions]
            yield torch.stack(halves, 1) * self.gain
