"""The operations that Python computes, outside the kernel: those that begin a pass, end it, or talk to other ranks."""

from collections.abc import Callable

import numpy as np
import torch

from foredraft.models.backends.cpu.weights import PackedWeights
from foredraft.models.backends.torch.functions import top_k
from foredraft.models.group import Group
from foredraft.models.program import operations as ops


def host_function(op: ops.Operation, weights: PackedWeights, group: Group | None) -> Callable[..., np.ndarray]:
    """What computes `op` from the batch, its packed rows and its inputs. It keeps no reference to `op`."""
    width = op.width
    match op:
        case ops.Embed(by_position=by_position):
            look_up = weights.row_reader(op.table)
            return lambda _, rows: look_up(rows.positions if by_position else rows.tokens)
        case ops.Input():
            return lambda batch, _: np.zeros(width) if batch.features is None else batch.features
        case ops.TopK():
            return _on_tensor(lambda x: top_k(x, width // 2))
        case ops.SumRanks() if group:
            return _on_tensor(group.sum)
        case ops.JoinRanks() if group:
            return _on_tensor(lambda part: group.join(part)[:, :width])
    raise TypeError(f"the CPU back end cannot run {type(op).__name__}")


def _on_tensor(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., np.ndarray]:
    return lambda _batch, _rows, x: function(torch.from_numpy(x)).numpy()
