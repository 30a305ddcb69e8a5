"""A second output for a target: the features that its drafter reads."""

from dataclasses import replace
from typing import NamedTuple

import torch

from foredraft.models.program.operations import Concat, Linear, Norm
from foredraft.models.program.program import Program
from foredraft.models.weights.matrix import Matrix


class Taps(NamedTuple):
    layers: tuple[int, ...]  # The target's layers whose outputs are read, from 0.
    projection: Matrix  # From those outputs, side by side, to one feature.
    epsilon: float  # Of the RMS norm that follows. It has no weight, and keeps every value within float16's range.


def tap(program: Program, taps: Taps) -> Program:
    """The program, with the features of every row computed just before it narrows to the wanted ones."""
    # As in transformers, the last layer's output includes the final norm.
    outputs = (*program.layer_outputs[:-1], *program.wanted.inputs)
    tapped = tuple(outputs[layer] for layer in taps.layers)
    joined = Concat(tapped, sum(output.width for output in tapped))
    projected = Linear((joined,), taps.projection.outputs, (taps.projection.served_in(program.dtype),), None)
    features = Norm((projected,), projected.width, torch.ones(projected.width), None, taps.epsilon)
    at = program.operations.index(program.wanted)
    operations = (*program.operations[:at], joined, projected, features, *program.operations[at:])
    return replace(program, operations=operations, features=features)
