"""Activation functions, on one row of float32."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from foredraft.models.backends.activations import Activation
from foredraft.models.backends.cpu.rowwise import exp, f32
from foredraft.models.jit import kernel
from foredraft.models.program.operations import Clamp


class Form(IntEnum):
    """The number by which a record names each `Activation.form`."""

    LINEAR = 0
    SIGMOID = 1
    RELU2 = 2
    SMOOTH = 3
    CLAMP = 4


class PackedActivation(NamedTuple):
    """An `Activation` as a record."""

    form: int = Form.LINEAR
    slope: float = 0.0
    curve: float = 0.0
    limit: float = 0.0

    @classmethod
    def of(cls, function: str | Clamp) -> "PackedActivation":
        activation = Activation.of(function)
        return cls(Form[activation.form.upper()], activation.slope, activation.curve, activation.limit)


@kernel
def activate(a: PackedActivation, out: np.ndarray, gate: np.ndarray, up: np.ndarray) -> None:
    """out = function(gate), times `up` unless that is empty. One gate may stand for all of `up`. NaN stays NaN."""
    slope, curve, limit = f32(a.slope), f32(a.curve), f32(a.limit)
    if a.form == Form.CLAMP:
        for i in range(gate.size):
            x = limit if gate[i] > limit else gate[i]
            held = np.copysign(limit, up[i]) if abs(up[i]) > limit else up[i]
            out[i] = x / (f32(1) + exp(-x * slope)) * (held + f32(1))
        return
    if a.form == Form.SMOOTH:
        for i in range(gate.size):
            x = gate[i]
            out[i] = x / (f32(1) + exp(-x * (slope + curve * x * x)))
    elif a.form == Form.SIGMOID:
        for i in range(gate.size):
            out[i] = sigmoid(gate[i])
    elif a.form == Form.RELU2:
        for i in range(gate.size):
            out[i] = f32(0) if gate[i] < 0 else gate[i] * gate[i]
    else:
        for i in range(gate.size):
            out[i] = gate[i]
    out[gate.size : up.size] = out[0]
    for i in range(up.size):
        out[i] *= up[i]


@kernel
def sigmoid(x: np.float32) -> np.float32:
    return f32(1) / (f32(1) + exp(-x))


@kernel
def softplus(x: np.float32) -> np.float32:
    """log(1 + exp(x)) = max(x, 0) + 2 atanh(z), where z is at most a third, so eight terms of a series do."""
    small = exp(-abs(x))
    z, series = small / (f32(2) + small), f32(0)
    for power in range(15, 0, -2):
        series = series * z * z + f32(1) / f32(power)
    return (f32(0) if x < 0 else x) + f32(2) * z * series
