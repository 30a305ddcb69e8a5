"""What the target is asked to generate. Every value here is checked and every default filled in."""

from dataclasses import dataclass
from enum import Enum, auto


class Mode(Enum):
    AUTO = "auto"  # Pipelined, and trimmed by the controller down to no drafting at all.
    OFF = "off"
    SERIAL = "serial"
    PIPELINED = "pipelined"


@dataclass(frozen=True)
class Exact:
    """Keep a proposal only if it is the target's own pick."""


@dataclass(frozen=True)
class Rejection:
    """Keep a proposal with probability p/q, else sample the residual (arXiv 2211.17192)."""


@dataclass(frozen=True)
class TopK:
    """Keep a proposal whose score is among the target's `k` highest."""

    k: int


@dataclass(frozen=True)
class Margin:
    """Keep a proposal whose score is within `delta` of the target's highest."""

    delta: float


Rule = Exact | Rejection | TopK | Margin


class Guarantee(Enum):
    """Every front spells it by its name."""

    SAME_TOKENS = auto()
    SAME_DISTRIBUTION = auto()
    APPROXIMATE = auto()


MAX_DRAFT_TOKENS = 16


@dataclass(frozen=True)
class Speculation:
    mode: Mode = Mode.AUTO
    max_draft_tokens: int | None = None  # 1 to MAX_DRAFT_TOKENS; None leaves it to the server.
    rule: Rule = Exact()

    @property
    def needs_proposals(self) -> bool:
        """Whether a token depends on its proposal, so that the target must wait for one at every position."""
        return self.rule not in (Exact(), TopK(1), Margin(0.0))

    def guarantee(self, invariant: bool) -> Guarantee:
        """What a reply may claim, given whether the target's logits are independent of the batch."""
        if not self.needs_proposals:
            return Guarantee.SAME_TOKENS if invariant else Guarantee.SAME_DISTRIBUTION
        return Guarantee.SAME_DISTRIBUTION if self.rule == Rejection() else Guarantee.APPROXIMATE


@dataclass(frozen=True)
class Sampling:
    """The defaults are neutral. docs/sampler.md defines each step."""

    seed: int = 0  # Below 2**64.
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, finite bias), each id once.


@dataclass(frozen=True)
class Claim:
    """An output to be checked. The target is told each token, and reports its doubts."""

    tokens: tuple[int, ...]  # At least one. Only the last may be an end token.
    sampling: Sampling  # The request's own leaves out top-k, top-p and min-p, so that their edge can be seen.
    rule: Rule = Exact()
    excused: frozenset[int] = frozenset()  # The positions that answer to `rule`. The others must be the target's picks.


@dataclass(frozen=True)
class Request:
    """One choice of one call."""

    id: str  # Unique for the life of the replica.
    prompt: tuple[int, ...]
    max_tokens: int  # At least 1; with the prompt it fits the context.
    sampling: Sampling = Sampling()
    speculation: Speculation = Speculation()
    choice: int = 0  # Keys the noise, so that the choices of one call differ.
    end_tokens: frozenset[int] = frozenset()  # The EOS ids unless they are ignored, and the caller's stop ids.
    min_tokens: int = 0  # No end token is picked until the output is this long.
    logprobs: int | None = None  # How many alternatives to report; None reports nothing.
    grammar: str | None = None  # An llguidance grammar, known to compile.
    prediction: tuple[int, ...] = ()  # What the caller expects the output to be. It affects only the speed.
    cache_salt: str = ""
    output: tuple[int, ...] = ()  # What another replica has written. It is short of `max_tokens`, with no end token.
    claim: Claim | None = None  # Makes it an audit. Its mode is off, and `max_tokens` at most the claim's length.

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_tokens


@dataclass(frozen=True)
class Submission:
    """A request on its way to the target, with the tokens that it already has if it is being resumed."""

    request: Request
    output: tuple[int, ...]
