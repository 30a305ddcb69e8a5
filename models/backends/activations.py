"""The activation functions of the tuned kernels, as the few forms that both the CPU's and the GPU's compute."""

from dataclasses import dataclass

from foredraft.models.backends.errors import UnsupportedError
from foredraft.models.program.operations import OTHER_ACTIVATIONS, SLOPE_AND_CURVE, Clamp


@dataclass(frozen=True)
class Activation:
    """A form with its constants. A Triton kernel is compiled for one, and a CPU's is handed it as a record."""

    form: str  # "smooth" for those of SLOPE_AND_CURVE, "clamp" for a `Clamp`, or one of OTHER_ACTIVATIONS.
    slope: float = 0.0
    curve: float = 0.0
    limit: float = 0.0

    @classmethod
    def of(cls, function: str | Clamp) -> "Activation":
        """The form of an operation's `function`. Raises `UnsupportedError` if it has none."""
        if isinstance(function, Clamp):
            return cls("clamp", float(function.slope), limit=float(function.limit))
        if function in SLOPE_AND_CURVE:
            return cls("smooth", *SLOPE_AND_CURVE[function])
        if function in OTHER_ACTIVATIONS:
            return cls(function)
        raise UnsupportedError(f"they lack the activation {function!r}")
