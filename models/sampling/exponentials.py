"""Exponentials of a whole row of logits, sooner than `np.exp` gives them.

Without AVX-512, NumPy takes them one at a time, which costs more than all the rest of sampling. A polynomial that
vectorises is several times quicker, but its last bits differ. So wherever a token is at stake it only *bounds* a
result: if the bounds leave any doubt, `np.exp` decides.
"""

from math import factorial, log
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float64
from numba.extending import intrinsic

from foredraft.models.jit import kernel

# An estimate is within this share of `np.exp`'s result. The two are each within 2**-51 of the truth.
RELATIVE_ERROR = 2.0**-49
LOWEST_ESTIMATED = -700.0  # Lower logits get this one's estimate, which is still a normal number.
SHORT_ROW = 4096  # Up to this many logits, estimates save no time.

_HEAVY = -12.0  # In a sum, the error of an estimate above this logit would too often reach the last bit.
_LOG2_E = 1 / log(2)
_LN_2_HIGH = int(log(2) * 2**32) / 2**32  # Short, so that its multiples are exact,
_LN_2_LOW = 1.9082149292705877e-10  # and the rest of ln 2.
_ROUNDER = 1.5 * 2**52  # Adding it rounds to an integer, which is then in the low bits of the sum.
_TAYLOR = tuple(1 / factorial(power) for power in range(14))


@intrinsic
def _multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the CPU has it. An estimate may be rounded either way."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double = arguments[0].type
        function_type = ir.FunctionType(double, [double] * 3)
        return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [double], function_type), arguments)

    return float64(float64, float64, float64), generate


@kernel
def _estimate(logit: float) -> float:
    """exp(logit), as 2**power * exp(rest) with |rest| <= ln(2) / 2."""
    logit = logit if logit > LOWEST_ESTIMATED else LOWEST_ESTIMATED
    rounded = _multiply_add(logit, _LOG2_E, _ROUNDER)
    power = rounded - _ROUNDER
    rest = _multiply_add(power, -_LN_2_LOW, _multiply_add(power, -_LN_2_HIGH, logit))
    # The even and the odd terms make two chains, which the CPU works on side by side.
    square, even, odd = rest * rest, _TAYLOR[12], _TAYLOR[13]
    for term in (10, 8, 6, 4, 2):
        even, odd = _multiply_add(even, square, _TAYLOR[term]), _multiply_add(odd, square, _TAYLOR[term + 1])
    series = 1 + _multiply_add(square, _multiply_add(rest, odd, even), rest)
    return series * np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)


@kernel
def _fill_estimates(logits: np.ndarray, estimates: np.ndarray) -> None:
    for place in range(logits.size):
        estimates[place] = _estimate(logits[place])


@kernel
def _fill_bounds(logits: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
    for place in range(logits.size):
        estimate = _estimate(logits[place])
        lower[place] = estimate * (1 - RELATIVE_ERROR) if logits[place] > LOWEST_ESTIMATED else 0.0
        upper[place] = estimate * (1 + RELATIVE_ERROR)


def estimate_exp(logits: np.ndarray) -> np.ndarray:
    """`np.exp(logits)` to within `RELATIVE_ERROR`, for float64 logits that are at most 0."""
    estimates = np.empty_like(logits)
    _fill_estimates(logits, estimates)
    return estimates


def sum_exp(logits: np.ndarray) -> float:
    """`np.exp(logits).sum()` to the last bit, for float64 logits that are at most 0.

    A rounded sum never falls when a term rises. So if the terms' lower and upper bounds have the same sum, that is the
    sum of the terms. They nearly always do if the few heavy terms are exact.
    """
    if len(logits) > SHORT_ROW:
        is_heavy = logits > _HEAVY
        if np.count_nonzero(is_heavy) < len(logits) // 4:
            lower, upper = np.empty_like(logits), np.empty_like(logits)
            _fill_bounds(logits, lower, upper)
            heavy = np.flatnonzero(is_heavy)
            lower[heavy] = upper[heavy] = np.exp(logits[heavy])
            if (total := lower.sum()) == upper.sum():
                return float(total)
    return float(np.exp(logits).sum())
