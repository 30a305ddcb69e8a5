"""What an audit is given, and what it finds. `decoder.proto` describes each field."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from foredraft.cluster.api.query import Query
from foredraft.decoding.output import Finish, Origin
from foredraft.decoding.request import Sampling
from foredraft.text.replies.parts import Message


@dataclass(frozen=True)
class Identity:
    """The model that a server says it runs."""

    target: str
    revision: str = ""
    adapter: str = ""
    served_model_name: str = ""


@dataclass(frozen=True)
class Issued:
    """The server's part of a receipt."""

    sampler_version: int
    identity: Identity
    fingerprint: str
    tokenizer_digest: str
    prompt_ids: tuple[int, ...]
    max_tokens: int
    # These are set on the way out. On the way in, they have become part of the query.
    sampling: Sampling | None = None
    date: datetime.date | None = None
    separate_reasoning: bool = False


@dataclass(frozen=True)
class Receipt:
    """A receipt as the caller gave it: nothing is checked yet."""

    issued: Issued
    query: Query
    index: int
    text: str
    message: Message | None  # What the caller was told that the text comes to.
    token_ids: tuple[int, ...]
    origins: tuple[Origin, ...]
    finish: Finish | None
    defaults: Mapping[str, object]  # The part of `query` that the server chose, by name.
    resumed_tokens: int
    http_route: str


class Signed(Enum):
    NOT = auto()
    INVALID = auto()
    BY_UNKNOWN_KEY = auto()
    BY_TRUSTED_KEY = auto()


@dataclass(frozen=True)
class AuditQuery:
    receipt: Receipt
    tolerance: float | None = None
    cache_salt: str = ""
    signed: Signed = Signed.NOT
    has_trusted_keys: bool = False


class Verdict(Enum):
    """What an audit concludes, gravest first."""

    INCONSISTENT = 0
    INCONCLUSIVE = 1
    CONSISTENT = 2


class Excuse(Enum):
    """Why a token that is not the target's pick is no evidence against the receipt."""

    NONE = "none"
    RULE = "rule"
    ROUNDING = "rounding"
    UNPROVEN = "unproven"  # It may be rounding.


class Objection(NamedTuple):
    """One reason why a receipt is not simply consistent."""

    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class Departure:
    """A token of the receipt that the target would not have picked. See `Doubt` for its margin and its error."""

    position: int
    token_id: int
    token_text: str
    pick_id: int | None
    pick_text: str
    margin: float
    error: float
    excuse: Excuse


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    reasons: list[str]
    departures: list[Departure]
    checked_tokens: int
    tolerance: float
    target: str
    fingerprint: str
    signed: Signed
    notes: list[str]
