"""Correctly rounded functions for the constants that are computed at load, which are thus the same on every CPU.

A math library only estimates a result, in float64. Where its error could reach the last bit of the float32, which is
about once in a million, arithmetic on integers decides.
"""

from collections.abc import Callable
from typing import Any

import mpmath
import torch
from torch.overrides import TorchFunctionMode

_DOUBT = 2.0**-44  # An estimate is trusted to be within this share of the truth. That is at least 256 ulp of float64.
_PRECISE = mpmath.MPContext()
_PRECISE.prec = 256
_FUNCTIONS = {
    torch.cos: _PRECISE.cos,
    torch.sin: _PRECISE.sin,
    torch.exp: _PRECISE.exp,
    torch.log: _PRECISE.log,
    torch.pow: _PRECISE.power,
}


def correctly_rounded(function: Callable[..., torch.Tensor], *arguments: torch.Tensor) -> torch.Tensor:
    """The float32 nearest to the true value of torch's `cos`, `sin`, `exp`, `log` or `pow`, at float32 arguments."""
    wide = torch.broadcast_tensors(*(argument.double() for argument in arguments))
    estimate = function(*wide)
    inner, outer = (estimate * (1 - _DOUBT)).float(), (estimate * (1 + _DOUBT)).float()
    for place in map(tuple, (inner.abs() < outer.abs()).nonzero().tolist()):
        truth = abs(_FUNCTIONS[function](*(argument[place].item() for argument in wide)))
        halfway = (inner[place].item() + outer[place].item()) / 2
        if truth == abs(halfway):
            inner[place] = halfway  # That rounds to the even one.
        elif truth > abs(halfway):
            inner[place] = outer[place]
    return inner


class CorrectlyRoundedPowers(TorchFunctionMode):
    """Within it, `number ** tensor` is correctly rounded, in transformers' code too."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__rpow__":
            exponents, base = args
            return correctly_rounded(torch.pow, torch.tensor(base, dtype=torch.float32), exponents)
        return function(*args, **kwargs or {})
