"""What the target and the drafter say to each other.

The target sends a `Sync`: the requests, their new tokens, and how to draft for each. The drafter sends `Drafts`: a
tree of guesses for each request. Neither ever waits for a reply, and any message may be late, lost or repeated. Three
things make that harmless.

1. The target is the only writer of a text, and the text only grows. So a `Draft`, a tree of tokens hanging from a
   length of that text, validates itself: walk the tokens committed since then down the tree, and whatever is left
   below them is still a guess at what comes next.

2. Each message is a whole state, not an event. A `Sync` names every request to be drafted for and carries all that
   the drafter has not acknowledged; a request that it omits is over. `Drafts` holds the tree of every request that
   the drafter knows, and the trees' anchors are the acknowledgement; a request that it omits must be sent again.
   Loss, cancellation, preemption and a restarted drafter are all the same case. Only a request that the drafter
   has *declined*, because something went wrong with it there, is not sent again: the target writes it alone.

3. Each message has a `Stamp`, and the highest wins. A mailbox never needs to hold more than one.

A drafter may read the target's hidden states in place of the text. These `Features` are acknowledged and sent again
in the same way as tokens, a bounded stretch at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, isclose
from typing import Any, NamedTuple

from foredraft.decoding.request import Request


class Stamp(NamedTuple):
    """Orders the messages of one sender, across its restarts."""

    incarnation: int  # Goes up when the sender is restarted.
    number: int

    def next(self) -> "Stamp":
        return Stamp(self.incarnation, self.number + 1)


NEVER = Stamp(-1, 0)  # Below the stamp of every message.
TokenTree = dict[int, "TokenTree"]  # From each token to those that follow it.


# From the target to the drafter.


class DraftParams(NamedTuple):
    """How to draft for one request. The default asks for nothing."""

    # A window of k proposals gets one more if its survival, the chance that all k are accepted, is at least
    # thresholds[k]. So no window is longer than this tuple, and zeros ask for a window of fixed length.
    thresholds: tuple[float, ...] = ()
    # None: the target wants a window now. Otherwise it is busy with a pass over these drafts, and the drafter runs
    # ahead: it prepares a window for each likely verdict, each on a branch of its tree.
    verifying: TokenTree | None = None
    max_branches: int = 0  # How many of those windows may grow in one step; 0 forbids running ahead.
    min_branch_chance: float = 1.0  # No branch less likely than this is grown, which also bounds the tree.
    # What each threshold rises by while the target waits. Running ahead, a step takes none of the target's time.
    price_of_waiting: float = 0.0

    def wants_more(self, length: int, survival: float) -> bool:
        """Whether a window of `length` proposals, all accepted with the chance `survival`, should get another."""
        price = self.price_of_waiting if self.verifying is None else 0.0
        return length < len(self.thresholds) and survival >= self.thresholds[length] + price


class Features(NamedTuple):
    """The target's hidden states for a stretch of committed text."""

    start: int  # The position of the first row.
    rows: Any  # An array [positions, width].


@dataclass(frozen=True)
class Update:
    """One request's part of a `Sync`."""

    request: Request | None  # None once the drafter has acknowledged it.
    start: int  # Where in the text, prompt included, `tokens` begin.
    tokens: tuple[int, ...]
    params: DraftParams
    features: Features | None = None


@dataclass(frozen=True)
class Sync:
    """The target's message: every request that is to be drafted for."""

    stamp: Stamp
    updates: Mapping[int, Update]  # By a key that the target never uses twice.


# From the drafter to the target.


class Distribution(NamedTuple):
    """The very distribution that a proposal was drawn from: the q of rejection sampling."""

    tokens: tuple[int, ...]
    probabilities: tuple[float, ...]

    def could_give(self, token: int, vocab_size: int) -> bool:
        """Whether this is a distribution over distinct tokens of the vocabulary, from which `token` can be drawn."""
        tokens, probabilities = self
        return (
            token in tokens
            and len(set(tokens)) == len(tokens) == len(probabilities)
            and 0 <= min(tokens) <= max(tokens) < vocab_size
            and isclose(sum(probabilities), 1)
            and min(probabilities) >= 0
            and probabilities[tokens.index(token)] > 0
        )


# The fields of a `Guess`. A tree has hundreds and is sent at every step, and plain tuples pickle ten times faster.
PackedGuess = tuple[int, float, tuple["PackedGuess", ...], Distribution | None]


class Guess(NamedTuple):
    """A node of a draft tree. Among siblings the first is the proposal; the others are runners-up."""

    token: int
    confidence: float  # The chance that it comes next, given that its parent did.
    children: tuple[PackedGuess, ...] = ()
    distribution: Distribution | None = None  # Only on a proposal under the rejection rule.


@dataclass(frozen=True)
class Draft:
    """One request's part of `Drafts`."""

    anchor: int  # How many tokens of the text the drafter has received. The guesses follow the last of them.
    guesses: tuple[PackedGuess, ...] = ()
    backlog: int = 0  # How many of those tokens its model has yet to read, while it works through a prompt.
    stuck: bool = False  # The line of proposals cannot grow: there is no guess, no page or no context left.
    features_read: int | None = None  # For how many positions it has read features; None while it wants none.

    def after(self, text: Sequence[int]) -> tuple[PackedGuess, ...]:
        """The guesses at what follows `text`, which may have grown since the anchor. Empty if it left the tree."""
        guesses = self.guesses
        for position in range(self.anchor, len(text)):
            if not guesses:
                break
            guesses = next((children for token, _, children, _ in guesses if token == text[position]), ())
        return guesses


class Traits(NamedTuple):
    """What a drafter declares about itself. The defaults describe a small language model, and lookup alone."""

    tokens_per_step: int = 1
    max_window: int | None = None  # The most that its model can draft from one verdict; None if it can always go on.
    can_run_ahead: bool = True  # It can draft beyond proposals that the target has not judged yet.
    reads_features: bool = False  # It needs the target's hidden states, and so drafts afresh after every verdict.

    @classmethod
    def of_block(cls, size: int) -> "Traits":
        """The traits of a drafter that fills a block of `size` tokens in one step, from the target's features."""
        return cls(tokens_per_step=size, max_window=size, can_run_ahead=False, reads_features=True)

    def steps_for(self, length: int) -> int:
        """How many draft steps a window of `length` proposals takes."""
        return ceil(min(length, self.max_window or length) / self.tokens_per_step)

    @property
    def fills_window_at_once(self) -> bool:
        """Whether its first step gives all that it can draft."""
        return self.max_window == self.tokens_per_step

    @property
    def steps_per_extra_token(self) -> float:
        """How many more steps a window takes for each token that it grows by, on average."""
        return 0.0 if self.fills_window_at_once else 1 / self.tokens_per_step


class DrafterCosts(NamedTuple):
    """The drafter's costs in seconds, as timed at load and since. The target also measures what it really waits."""

    per_step: float = 0.0  # Of a step, however little is in it.
    per_window: float = 0.0  # What each window that grows in a step adds to it.
    per_prompt_token: float = 0.0  # For reading a text that is new to the drafter.
    # What each request adds to a turn of the drafter's loop, with its branches and the host's work. 0 until measured.
    per_request: float = 0.0

    @classmethod
    def of(cls, pass_seconds: Callable[[int], float]) -> "DrafterCosts":
        """The costs of a model that spends one row on each window, from the seconds of its pass by rows."""
        per_window = (pass_seconds(8) - pass_seconds(1)) / (8 - 1)
        per_prompt_token = (pass_seconds(256) - pass_seconds(8)) / (256 - 8)
        return cls(max(pass_seconds(1) - per_window, 0), per_window, per_prompt_token)


@dataclass(frozen=True)
class Drafts:
    """The drafter's message: its tree for every request that it knows."""

    stamp: Stamp
    answers: Stamp  # The newest `Sync` that the drafter had.
    drafts: Mapping[int, Draft]  # By the keys of that `Sync`.
    traits: Traits
    costs: DrafterCosts
    declined: frozenset[int] = frozenset()  # The keys of that `Sync` for which it will never draft.
