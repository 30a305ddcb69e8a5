"""What block drafters and heads share in reading their checkpoints."""

from contextlib import AbstractContextManager

import numpy as np

from foredraft.decoding.errors import StartupError
from foredraft.models.loading import loading
from foredraft.models.weights.tensors import Tensors


def loading_drafter(name: str) -> AbstractContextManager[None]:
    """As `loading`, with one thread for torch. More would spin between its small operations, against the kernels'."""
    return loading(name, threads=1)


def read_target_ids(tensors: Tensors, rows: int, vocab_size: int) -> np.ndarray:
    """The target's token for each of the `rows` of a drafter's `lm_head`. With fewer rows than tokens, `d2t` says."""
    if rows == vocab_size:
        return np.arange(rows)
    ids = np.arange(rows) + tensors.read("d2t", rows).long().numpy()
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < rows:
        raise StartupError(f"{tensors.model_name} is damaged: its d2t does not lead to distinct tokens of the target")
    return ids
