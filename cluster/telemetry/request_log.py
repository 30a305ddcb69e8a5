"""One log line for each request. It is made of counts and times, so no prompt or output can reach it."""

import contextvars
import logging
from dataclasses import dataclass, field
from enum import Enum
from urllib.parse import quote

from foredraft.cluster import ray_internals
from foredraft.decoding.output import Delta, Origin, Stats
from foredraft.decoding.request import Request

# Below Serve's logger, whose handlers write the replica's log, and not Foredraft's, which reaches a user's terminal.
logger = logging.getLogger("ray.serve.foredraft")
logger.setLevel(logging.INFO)

_LONGEST_ID = 128


class Outcome(Enum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"  # The caller left, or its deadline passed.
    FAILED = "failed"


@dataclass
class RequestRecord:
    """What one request has had from this replica. The times are seconds on one clock."""

    request: Request
    call_id: str
    tenant: str
    opened: float
    first_token: float | None = None
    last_token: float = 0.0
    tokens: int = 0
    accepted_tokens: int = 0
    cached_tokens: int = 0
    audited_tokens: int = 0  # An audit has only these: it generates nothing.
    stats: Stats = field(default_factory=Stats)

    def absorb(self, delta: Delta, now: float) -> None:
        if self.request.claim:
            self.audited_tokens += len(delta.tokens)
            return
        self.stats = delta.stats
        if not delta.tokens:
            return
        if self.first_token is None:
            self.first_token = now
            # A request that is resumed or replayed can find more than its prompt in the cache.
            self.cached_tokens = min(delta.stats.cached_tokens, len(self.request.prompt))
        self.last_token = now
        self.tokens += len(delta.tokens)
        self.accepted_tokens += sum(token.origin in (Origin.ACCEPTED, Origin.RELAXED) for token in delta.tokens)

    @property
    def time_to_first_token(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.opened

    @property
    def time_per_output_token(self) -> float | None:
        if self.first_token is None or self.tokens < 2:
            return None
        return (self.last_token - self.first_token) / (self.tokens - 1)


def call_id() -> str:
    """Serve's id of the call in hand. A caller can choose it, so it is cut and percent-encoded."""
    return quote(ray_internals.request_id()[:_LONGEST_ID], safe=":", errors="backslashreplace")


def log_request(record: RequestRecord, outcome: Outcome, now: float) -> None:
    _log(
        request_id=record.call_id,
        choice=record.request.choice,
        outcome=outcome.value,
        prompt_tokens=len(record.request.prompt),
        cached_tokens=record.cached_tokens,
        resumed_tokens=len(record.request.output),
        generated_tokens=record.tokens,
        drafted_tokens=record.stats.drafted_tokens,
        accepted_tokens=record.accepted_tokens,
        target_passes=record.stats.target_passes,
        audited_tokens=record.audited_tokens if record.request.claim else None,
        time_to_first_token_seconds=record.time_to_first_token,
        duration_seconds=now - record.opened,
        tenant=record.tenant,
    )


def log_refusal(reason: str, tenant: str) -> None:
    _log(request_id=call_id(), outcome="refused", reason=reason, tenant=tenant)


def _log(**fields: str | float | None) -> None:
    line = " ".join(
        f"{name}={value:.3f}" if isinstance(value, float) else f"{name}={value}"
        for name, value in fields.items()
        if value is not None
    )
    contextvars.Context().run(logger.info, "%s", line)  # In the call's context, Serve would add the id as it came.
