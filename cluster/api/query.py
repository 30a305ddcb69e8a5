"""The one request type that both fronts translate into, and the chunks that they translate back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from foredraft.cluster.api.chat import Chat
from foredraft.decoding.output import Finish, Origin
from foredraft.decoding.request import Guarantee, Speculation
from foredraft.text.replies.parts import Part


@dataclass(frozen=True)
class JsonSchema:
    text: str


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Progress:
    """What the caller has of one choice."""

    token_ids: tuple[int, ...] = ()
    origins: tuple[Origin, ...] = ()
    finished: bool = False


@dataclass(frozen=True)
class Resume:
    """A reply that another replica began. Its first message had the fingerprint and the digest."""

    fingerprint: str
    request_digest: str
    choices: Mapping[int, Progress]  # By index. One that is left out starts afresh.


@dataclass(frozen=True)
class Query:
    """A call as the user made it: nothing is checked yet, and None means unset."""

    input: str | Sequence[int] | Chat
    model: str | None = None
    n: int | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)  # Those of `SAMPLING_OPTIONS` that are set.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    speculation: Speculation = field(default_factory=Speculation)
    prediction: str = ""
    logprobs: int | None = None  # How many alternatives to report for each token.
    constraint: JsonSchema | Regex | None = None
    cache_salt: str = ""
    resume: Resume | None = None
    receipt: bool = False
    expected_fingerprint: str = ""
    echo: bool = False  # Give the prompt back, with its logprobs if any are asked for. `max_tokens` may then be 0.
    more_prompts: Sequence[str | Sequence[int]] = ()  # After `input`. Choice c of prompt p has the index p * n + c.


@dataclass(frozen=True)
class Logprob:
    token_id: int
    piece: bytes  # The token's own bytes, which need not be whole UTF-8.
    logprob: float
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Echo:
    """The prompt, given back."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...]  # One for each token but the first, if they were asked for.


@dataclass(frozen=True)
class Summary:
    """How one choice ended."""

    finish: Finish
    guarantee: Guarantee
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    target_passes: int
    drafted_tokens: int
    accepted_tokens: int  # Proposals kept, the relaxed ones included.
    relaxed_tokens: int  # Kept, though the target alone would have picked another.
    unproposed_tokens: int  # Sampled alone under a rule that wants a proposal, because none came in time.
    ready_windows: int
    reasoning_tokens: int = 0  # Those of `completion_tokens` that a separated thought took.
    stop_string: str | None = None  # The one that ended it.


@dataclass(frozen=True)
class Transcript:
    """All of one choice, for its receipt."""

    text: str
    token_ids: Sequence[int]
    origins: Sequence[Origin]
    parts: Sequence[Part]
    resumed_tokens: int  # How many of its tokens the call brought.


@dataclass(frozen=True)
class Chunk:
    """The next piece of one choice."""

    index: int
    text: str  # All that the model wrote, less its special tokens.
    token_ids: tuple[int, ...]
    origins: tuple[Origin, ...]  # One for each token.
    logprobs: tuple[Logprob, ...]  # One for each token, if they were asked for.
    summary: Summary | None = None  # On a choice's last chunk.
    parts: tuple[Part, ...] = ()  # Of a chat: what the text comes to. They may lag it.
    echo: Echo | None = None  # On a choice's first chunk, if it was asked for.
    transcript: Transcript | None = None  # On its last, if a receipt was asked for.
