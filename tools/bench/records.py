"""What a benchmark sends, and what it keeps of the replies."""

from dataclasses import dataclass, field
from typing import NamedTuple

from foredraft.tools.prompts import Prompt


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    raw: bool
    temperature: float
    seed: int
    max_tokens: int
    ignore_eos: bool
    cache_salt: str


class Chunk(NamedTuple):
    seconds: float  # Since the request was sent.
    tokens: int  # Taken as 1 where the server does not say.


@dataclass
class Sample:
    """One reply. None stands for what the server did not report."""

    category: str
    seed: int
    text: str = ""
    token_ids: list[int] | None = None
    chunks: list[Chunk] = field(default_factory=list)
    seconds: float = 0.0  # Until the last token, which need not have any text.
    tokens: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    target_passes: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    ready_windows: int | None = None


@dataclass(frozen=True)
class Round:
    """Some requests that every side answers in turn."""

    temperature: float
    concurrency: int
    repeat: int
    requests: tuple[int, ...]  # Request i asks prompt i, in a cycle, with the benchmark's seed + i.


@dataclass(frozen=True)
class Batch:
    """One side's turn in a round."""

    side: str
    round: Round
    seconds: float
    samples: list[Sample]  # In the order of `round.requests`.
