"""What the target is asked to generate. Every value here is checked and every default filled in."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from foredraft.decoding.option import Range, option, options_of


class Mode(Enum):
    """Whether a request is drafted for, and whether the two models overlap for it."""

    AUTO = "auto"  # The controller chooses the window and the overlap, down to no drafting at all.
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
    """What a reply promises of its text. Every front spells it by its name."""

    SAME_TOKENS = auto()
    SAME_DISTRIBUTION = auto()
    APPROXIMATE = auto()


MAX_DRAFT_TOKENS = 16


@dataclass(frozen=True)
class Speculation:
    """What a request asks of drafting."""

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
    """How a token is picked. The defaults are neutral, and docs/sampler.md defines each step.

    This is the one declaration of each option. The checks, both fronts and the command line's flags derive from it,
    and tests/service/test_sampling_options.py holds the .proto, the client, the sampler and the docs to it.
    """

    seed: int = option(0, Range(0, 2**64 - 1), "N", "the same seed gives the same text (default: drawn and printed)")
    # Within the ranges of the temperature and the penalties, a processed logit stays finite in float32.
    temperature: float = option(1.0, Range(1e-12, 100, or_zero=True), "T", "0 is greedy", in_generation_config=True)
    top_k: int = option(0, Range(0), "K", "sample among the K likeliest tokens; 0 keeps all", in_generation_config=True)
    top_p: float = option(
        1.0,
        Range(0, 1, excludes_low=True),
        "P",
        "sample among the likeliest tokens that add up to P",
        in_generation_config=True,
    )
    min_p: float = option(
        0.0, Range(0, 1), "P", "drop tokens less than P times as likely as the likeliest", in_generation_config=True
    )
    repetition_penalty: float = option(1.0, Range(0.01, 100), "X", "1 is none", in_generation_config=True)
    presence_penalty: float = option(0.0, Range(-2, 2), "X", "0 is none")
    frequency_penalty: float = option(0.0, Range(-2, 2), "X", "0 is none")
    # (token id, bias in BIAS_RANGE), each id once. It is no number, and each front has its own way to write it.
    logit_bias: tuple[tuple[int, float], ...] = ()

    def untruncated(self) -> "Sampling":
        """The same settings, with no token cut for being unlikely."""
        return replace(self, top_k=0, top_p=1.0, min_p=0.0)


SAMPLING_OPTIONS = options_of(Sampling)
BIAS_RANGE = Range(-100, 100)


@dataclass(frozen=True)
class Claim:
    """An output to be checked. The target is told each token, and reports its doubts."""

    tokens: tuple[int, ...]  # At least one. Only the last may be an end token.
    sampling: Sampling  # The request's own is `untruncated()`, so that an audit can see the tokens that were cut.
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
    grammar: str | None = None  # As text/grammars/constraints.py makes them, and known to compile.
    # The next five affect only the speed.
    prediction: tuple[int, ...] = ()  # What the caller expects the output to be.
    memory: tuple[int, ...] = ()  # Earlier replies with its salt, the newest first, each ending in a `BOUNDARY`.
    drafter_prompt: tuple[int, ...] = ()  # The prompt for a drafter with another tokenizer.

    cache_salt: str = ""
    urgent: bool = False  # Another tenant has most of the batch. So it is admitted first, and its prompt read apart.
    output: tuple[int, ...] = ()  # What another replica has written. It is short of `max_tokens`, with no end token.
    claim: Claim | None = None  # Makes it an audit. Its mode is off, and `max_tokens` at most the claim's length.

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_tokens

    @property
    def needs_distribution(self) -> bool:
        """Whether the target weighs a proposal by the drafter's probabilities."""
        return isinstance(self.speculation.rule, Rejection) and self.sampling.temperature != 0


@dataclass(frozen=True)
class Submission:
    """A request on its way to the target, with the tokens that it already has if it is being resumed."""

    request: Request
    output: tuple[int, ...]
