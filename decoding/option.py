"""How an option of a request is declared, so that its checks, its fields and its flag all come from one place."""

from dataclasses import dataclass, field, fields
from math import inf
from typing import Any


@dataclass(frozen=True)
class Range:
    """The numbers that a value may be. Infinity and NaN are never among them."""

    low: float
    high: float = inf
    excludes_low: bool = False
    or_zero: bool = False  # Zero is allowed too, though it is below `low`.

    def __contains__(self, value: float) -> bool:
        if self.or_zero and value == 0:
            return True
        above_low = value > self.low if self.excludes_low else value >= self.low
        return above_low and value <= self.high and value != inf

    def __str__(self) -> str:
        """The words that follow "must be" in a refusal."""
        lower_bound = f"above {self.low}" if self.excludes_low else f"at least {self.low}"
        if self.high == inf:
            bounds = f"finite and {lower_bound}"
        elif self.excludes_low:
            bounds = f"{lower_bound} and at most {self.high}"
        else:
            bounds = f"from {self.low} to {self.high}"
        return f"0, or {bounds}" if self.or_zero else bounds


@dataclass(frozen=True)
class Option:
    """A number that a caller may set."""

    type: type[int] | type[float]
    default: float
    range: Range
    metavar: str  # What stands for the value in `help`.
    help: str
    in_generation_config: bool  # Whether a model's generation_config.json may replace the default.


def option(default: float, range: Range, metavar: str, help: str, *, in_generation_config: bool = False) -> Any:
    """Declare a field of a dataclass as an option. Its type is that of `default`."""
    declared = Option(type(default), default, range, metavar, help, in_generation_config)
    return field(default=default, metadata={"option": declared})


def options_of(settings: type) -> dict[str, Option]:
    """The options that a dataclass declares, by name and in order."""
    return {each.name: each.metadata["option"] for each in fields(settings) if "option" in each.metadata}
