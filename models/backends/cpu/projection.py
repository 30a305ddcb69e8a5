"""One matrix product on its own, for what lies outside the compiled decoder."""

import numpy as np
import torch

from foredraft.models.backends.cpu.linear import project
from foredraft.models.backends.cpu.machine import LANES
from foredraft.models.backends.cpu.packing import pack_linear, padded
from foredraft.models.backends.cpu.team import Team


class Projection:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, team: Team, quantize: bool = False) -> None:
        self._outputs, self._inputs = weight.shape
        self._linear = pack_linear([[(weight, bias)]], quantize)
        self._team = team

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """[rows, inputs] to float32 [rows, outputs]."""
        width = self._linear.inputs
        x = np.zeros((len(rows), width + LANES), np.float32)
        x[:, : self._inputs] = rows
        levels = np.empty((len(rows), width // 2 + LANES), np.float32)
        out = np.empty((len(rows), padded(self._outputs)), np.float32)
        self._team.run(project, self._linear, 0, x, levels, out)
        return out[:, : self._outputs]
