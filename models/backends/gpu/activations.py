"""The activation functions. A kernel takes its `Activation` as a constant."""

import triton
import triton.language as tl


@triton.jit
def activate(x, FUNCTION: tl.constexpr):
    """Every form turns NaN into NaN, so that an overflow shows in the logits."""
    if FUNCTION.form == "smooth":
        x = x / (1 + tl.exp(-x * (FUNCTION.slope + FUNCTION.curve * x * x)))
    elif FUNCTION.form == "clamp":
        x = tl.where(x > FUNCTION.limit, FUNCTION.limit, x)
        x *= sigmoid(FUNCTION.slope * x)
    elif FUNCTION.form == "sigmoid":
        x = sigmoid(x)
    elif FUNCTION.form == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(FUNCTION.form == "linear")
    return x


@triton.jit
def activate_gated(gate, unit, FUNCTION: tl.constexpr):
    if FUNCTION.form == "clamp":
        unit = clamp(unit, -FUNCTION.limit, FUNCTION.limit) + 1
    return activate(gate, FUNCTION) * unit


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def softplus(x):
    """log(1 + exp(x)). The quotient makes up for the rounding of 1 + small, which would swamp a small result."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    return tl.maximum(x, 0.0) + tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))


@triton.jit
def clamp(x, least, most):
    """Unlike a card's minimum and maximum, it keeps NaN."""
    return tl.where(x < least, least, tl.where(x > most, most, x))


@triton.jit
def soft_cap(x, cap):
    """cap * tanh(x / cap)."""
    return cap * (2 / (1 + tl.exp(-2 * x / cap)) - 1)
