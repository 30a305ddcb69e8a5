"""A second output for a target: the features that its drafter reads."""

from dataclasses import replace
from typing import NamedTuple

import torch

from foredraft.models.program.operations import Concat, Linear, Norm, Operation
from foredraft.models.program.program import Program
from foredraft.models.weights.matrix import Matrix


class InputNorm(NamedTuple):
    """An RMS norm of the tapped outputs, before they are projected."""

    weight: torch.Tensor  # float32, as wide as all of them together.
    epsilon: float
    groups: int  # 1 norms them as a whole, and their number norms each for itself.


class Taps(NamedTuple):
    """A feature is some layers' outputs side by side, after whichever of the three steps here are given."""

    layers: tuple[int, ...]  # The target's layers whose outputs are read, from 0.
    projection: Matrix | None = None
    epsilon: float | None = None  # Of an RMS norm after the projection, which has no weight.
    input_norm: InputNorm | None = None
    final_norm: bool = True  # Whether the last layer's output includes it, as in transformers' `hidden_states`.

    @property
    def have_any_range(self) -> bool:
        """Whether a value may lie outside float16's range. After a norm with no weight, none does."""
        return self.epsilon is None


def tap(program: Program, taps: Taps) -> Program:
    """The program, with the features of every row computed just before it narrows to the wanted ones."""
    outputs = (*program.layer_outputs[:-1], *program.wanted.inputs) if taps.final_norm else program.layer_outputs
    tapped = tuple(outputs[layer] for layer in taps.layers)
    steps: list[Operation] = [Concat(tapped, sum(output.width for output in tapped))]
    if norm := taps.input_norm:
        steps.append(Norm((steps[-1],), steps[-1].width, norm.weight, None, norm.epsilon, norm.groups))
    if matrix := taps.projection:
        steps.append(Linear((steps[-1],), matrix.outputs, (matrix.served_in(program.dtype),), None))
    if taps.epsilon is not None:
        steps.append(Norm((steps[-1],), steps[-1].width, torch.ones(steps[-1].width), None, taps.epsilon))
    at = program.operations.index(program.wanted)
    return replace(program, operations=(*program.operations[:at], *steps, *program.operations[at:]), features=steps[-1])
