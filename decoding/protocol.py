"""What the target and the drafter say to each other.

Neither ever waits for a reply, and any message may be late, lost or repeated. Three things make that harmless.

The target is the only writer of a text, and the text only grows. So a `Draft`, a tree of tokens hanging from a
length of that text, validates itself: walk the tokens committed since then down the tree, and whatever is left
below them is still a guess at what comes next.

Each message is a whole state, not an event. A `Sync` names every request to be drafted for and carries all that the
drafter has not acknowledged; a request that it omits is over. `Drafts` holds the tree of every request that the
drafter knows, and the trees' anchors are the acknowledgement; a request that it omits must be sent again. Loss,
cancellation, preemption and a restarted drafter are all the same case.

A block drafter reads the target's hidden states in place of the text. These `Features` are acknowledged and sent
again in the same way, a bounded stretch at a time.

Each message has a `Stamp`, and the highest wins. A mailbox never needs to hold more than one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from foredraft.decoding.request import Request


class Stamp(NamedTuple):
    incarnation: int  # Goes up when the sender is restarted.
    number: int


NEVER = Stamp(-1, 0)
Verifying = dict[int, "Verifying"]  # A tree of tokens.


@dataclass(frozen=True)
class DraftParams:
    """How to draft for one request."""

    # A window of k tokens is extended while the chance that all k are accepted is at least thresholds[k].
    thresholds: tuple[float, ...] = ()
    # None: the target wants a window now. Otherwise it is busy with a pass over these drafts, and the drafter
    # prepares a window for each likely verdict.
    verifying: Verifying | None = None
    branches: int = 0  # How many of those windows may grow in one step; 0 forbids running ahead.
    least_chance: float = 1.0  # No branch less likely than this is grown, which also bounds the tree.

    def wants_more(self, length: int, reach: float) -> bool:
        return length < len(self.thresholds) and reach >= self.thresholds[length]


class Features(NamedTuple):
    start: int
    rows: Any  # An array with a row for each position from `start` on. All of them are committed.


@dataclass(frozen=True)
class Update:
    request: Request | None  # Until it has been acknowledged.
    start: int  # Where in the text, prompt included, `tokens` begin.
    tokens: tuple[int, ...]
    order: DraftParams
    features: Features | None = None


@dataclass(frozen=True)
class Sync:
    stamp: Stamp
    updates: Mapping[int, Update]  # By a key that the target never uses twice.


class Distribution(NamedTuple):
    """The very distribution that a proposal was drawn from."""

    tokens: tuple[int, ...]
    probabilities: tuple[float, ...]


# The fields of a `Guess`. A tree has hundreds and is sent at every step, and plain tuples pickle ten times faster.
Packed = tuple[int, float, tuple["Packed", ...], Distribution | None]


class Guess(NamedTuple):
    """A node of a draft tree. Among siblings the first is the proposal; the others are runners-up."""

    token: int
    confidence: float  # The chance that it comes next, given that its parent did.
    children: tuple[Packed, ...] = ()
    distribution: Distribution | None = None  # On a proposal under the rejection rule.


@dataclass(frozen=True)
class Draft:
    anchor: int  # How much of the text the drafter has.
    guesses: tuple[Packed, ...] = ()
    backlog: int = 0  # How much of that it has yet to read.
    stuck: bool = False  # The main line cannot grow.
    features: int | None = None  # From a block drafter: for how many positions it has them.

    def after(self, text: Sequence[int]) -> tuple[Packed, ...]:
        """What is left of the tree below `text`."""
        guesses = self.guesses
        for position in range(self.anchor, len(text)):
            if not guesses:
                break
            guesses = next((children for token, _, children, _ in guesses if token == text[position]), ())
        return guesses


class DrafterCosts(NamedTuple):
    """The drafter's costs in seconds, as timed at load. The target measures what it really waits."""

    step: float = 0.0
    row: float = 0.0  # What each window adds to a step.
    read: float = 0.0  # For each token of a text that is new to the drafter.
    block: int = 0  # How many tokens a block drafter gives in its one step. 0: a step gives one.

    @classmethod
    def of(cls, costs: Callable[[int], float]) -> "DrafterCosts":
        """For a model that guesses one token a step, from the seconds of a pass by its rows."""
        row = (costs(8) - costs(1)) / 7
        return cls(max(costs(1) - row, 0), row, read=(costs(256) - costs(8)) / 248)

    def seconds(self, length: int, windows: int) -> float:
        return (min(length, 1) if self.block else length) * (self.step + self.row * windows)


@dataclass(frozen=True)
class Drafts:
    stamp: Stamp
    answers: Stamp  # The newest `Sync` that the drafter had.
    drafts: Mapping[int, Draft]
    pace: DrafterCosts
