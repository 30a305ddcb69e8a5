"""Merging a LoRA adapter into transformers' own layers."""

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from foredraft.models.weights.adapter import Adapter
from foredraft.models.weights.low_rank import AdaptedMatrix
from foredraft.models.weights.names import short_name


def merge_adapter(model_name: str, model: PreTrainedModel, adapter: Adapter) -> None:
    """Merges in place.

    Each module that changes gets a parameter of its own, so a tied table changes only where the adapter says.
    """
    paths = {short_name(path): path for path, _ in model.named_parameters(remove_duplicate=False)}
    adapter.check_names(model_name, {name: model.get_parameter(path).shape for name, path in paths.items()})
    for name in filter(adapter.changes, paths):
        parent, _, attribute = paths[name].rpartition(".")
        module, original = model.get_submodule(parent), model.get_parameter(paths[name]).data
        weight = adapter.replacements.get(name, original)
        if update := adapter.updates.get(name):
            is_transposed = isinstance(module, Conv1D)
            stored = weight.T if is_transposed else weight
            adapter.check_shape(name, update.shape, stored.shape)
            merged = AdaptedMatrix(stored, update, original.dtype).dense()
            weight = merged.T.contiguous() if is_transposed else merged
        setattr(module, attribute, torch.nn.Parameter(weight.to(original.dtype), requires_grad=False))
