"""What the target reports about a request."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum


class Origin(Enum):
    """How a token came to be in the text."""

    ALONE = "alone"  # The target picked it with no proposal to judge.
    ACCEPTED = "accepted"  # A proposal that is the target's own pick.
    CORRECTED = "corrected"  # The target's replacement for a proposal.
    RELAXED = "relaxed"  # A proposal that the rule kept, though the target alone would have picked another.


class Finish(Enum):
    """Why a request ended."""

    STOP = "stop"  # At an end token.
    LENGTH = "length"  # At `max_tokens`.


@dataclass(frozen=True)
class Logprobs:
    """The log-probabilities at one position, from the target's raw logits."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token id, logprob), likeliest first.


@dataclass(frozen=True)
class Doubt:
    """What an audit reports of a claimed token that the target would not have picked."""

    pick: int | None  # None where the grammar allows nothing.
    margin: float  # The pick's score less the token's; infinite if the settings forbid the token.
    error: float  # How far the logits would have to be off for it to be allowed.
    allowed: bool  # Whether the acceptance rule of its position could have kept it.


@dataclass(frozen=True)
class Token:
    """A committed token."""

    id: int
    origin: Origin = Origin.ALONE
    logprobs: Logprobs | None = None
    doubt: Doubt | None = None


@dataclass
class Stats:
    """Counts that cannot be read off the tokens' origins."""

    cached_tokens: int = 0  # Prompt tokens found in the prefix cache.
    target_passes: int = 0  # Passes that gave this request a token, the one that ended its prefill included.
    drafted_tokens: int = 0  # Proposals put before the target.
    ready_windows: int = 0  # Passes whose proposals were at the target before the previous pass had ended.

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(**{name: count + getattr(other, name) for name, count in vars(self).items()})


class Refusal(str):
    """An error that the request itself has caused, and would cause again."""


@dataclass(frozen=True)
class Delta:
    """New tokens of one request. An end token is the last of them, and comes with `Finish.STOP`."""

    request_id: str
    tokens: tuple[Token, ...]
    stats: Stats  # Totals so far.
    finish: Finish | None = None
    error: str | None = None  # Ends the request too. `Engine` raises it as a `GenerationError`, unless a `Refusal`.

    @property
    def last(self) -> bool:
        """Whether it ends its request."""
        return self.finish is not None or self.error is not None


class Outbox:
    """Deltas that have not been collected yet. A request's are joined, so a slow reader gets fewer and larger ones."""

    def __init__(self) -> None:
        self._deltas: dict[str, list[Delta]] = {}

    def __bool__(self) -> bool:
        return bool(self._deltas)

    def add(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            self._deltas.setdefault(delta.request_id, []).append(delta)

    def take(self, request_ids: Iterable[str] | None = None) -> tuple[Delta, ...]:
        """Remove those requests' deltas, or all. Returns one for each, with all of its tokens and its newest stats."""
        chosen = list(self._deltas if request_ids is None else request_ids)
        return tuple(_join(self._deltas.pop(each)) for each in chosen)


def _join(deltas: list[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    return replace(deltas[-1], tokens=tuple(token for delta in deltas for token in delta.tokens))
