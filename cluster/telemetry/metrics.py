"""A replica's Prometheus metrics, which Ray exports with `ray_` before each name. docs/metrics.md defines them.

Tokens are only tallied as they pass. The tallies go to Ray once a second, and histograms once a request.
"""

import time
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Literal, Protocol, get_args

from ray.serve import metrics

from foredraft.actors.reports import Report
from foredraft.cluster import ray_internals
from foredraft.cluster.api.tenants import CALLER
from foredraft.cluster.telemetry.request_log import Outcome, RequestRecord, call_id, log_refusal, log_request
from foredraft.decoding.output import Delta, Origin
from foredraft.decoding.request import Request

RefusalReason = Literal["overloaded", "rate_limited", "unavailable"]

PUBLISH_SECONDS = 1.0  # Ray drops a gauge that is not set again.
_STEPS = (1, 1.5, 2, 3, 5, 7.5)
_REQUEST_BUCKETS = [round(step * decade, 3) for decade in (0.01, 0.1, 1, 10, 100) for step in _STEPS]
_TOKEN_BUCKETS = [round(step * decade, 4) for decade in (0.001, 0.01, 0.1, 1) for step in _STEPS]


class Actor(Protocol):
    """What the metrics read of a `Child`."""

    role: str
    up: bool
    incarnation: int
    report: Report


class _Tally(metrics.Counter):
    """A counter with one label or none, whose series start at zero: a rate misses the step that creates a series."""

    def __init__(self, name: str, description: str, label: str = "", values: Iterable[str] = ("",)) -> None:
        super().__init__(f"foredraft_{name}", description, (label,) if label else None)
        self._label = label
        self._unpublished: dict[str, float] = dict.fromkeys(values, 0)

    def add(self, amount: float, value: str = "") -> None:
        self._unpublished[value] = self._unpublished.get(value, 0) + amount

    def publish(self) -> None:
        for value, amount in self._unpublished.items():
            ray_internals.count(self, amount, {self._label: value} if self._label else None)
        self._unpublished.clear()


class Metrics:
    """Follows each request from `open` through its deltas to `close`, for the metrics and for the request log."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._records: dict[str, RequestRecord] = {}
        self._reports: dict[str, tuple[int, Report]] = {}  # By role: the incarnation and report last counted.

        self._requests = _Tally("requests", "Requests that have ended.", "outcome", [each.value for each in Outcome])
        self._refused = _Tally("refused_calls", "Calls turned away at once.", "reason", get_args(RefusalReason))
        self._prompt = _Tally("prompt_tokens", "Prompt tokens of requests that got a first token.")
        self._cached = _Tally("cached_tokens", "Prompt tokens found in the prefix cache.")
        self._generated = _Tally("generated_tokens", "Output tokens.", "origin", [each.value for each in Origin])
        self._audited = _Tally("audited_tokens", "Tokens that audits checked.")
        self._drafted = _Tally("drafted_tokens", "Proposals put before the target.")
        self._passes = _Tally("target_passes", "Passes of the target, once for each request that got a token.")
        self._ready = _Tally("ready_windows", "Those passes whose proposals were waiting at the target.")
        self._judged = _Tally("proposals_judged", "Proposals judged, by place in the window.", "position", ["1"])
        self._kept = _Tally("proposals_kept", "Proposals kept, by place in the window.", "position", ["1"])
        self._busy = _Tally("actor_busy_seconds", "Time spent running the model.", "actor", ())
        self._restarts = _Tally("actor_restarts", "Times that an actor was lost.", "actor", ())
        self._tenant_requests = _Tally("tenant_requests", "Requests that have ended.", "tenant", ())
        self._tenant_refused = _Tally("tenant_refused_calls", "Calls turned away at once.", "tenant", ())
        self._tenant_prompt = _Tally("tenant_prompt_tokens", "Prompt tokens, as in prompt_tokens.", "tenant", ())
        self._tenant_generated = _Tally("tenant_generated_tokens", "Output tokens.", "tenant", ())
        self._tallies = [metric for metric in vars(self).values() if isinstance(metric, _Tally)]

        self._up = metrics.Gauge("foredraft_actor_up", "1 while an actor is loaded and working.", ("actor",))
        self._running = metrics.Gauge("foredraft_requests_running", "Requests that the target is working on.")
        self._queued = metrics.Gauge("foredraft_requests_queued", "Requests that wait for the target.")
        self._pages_used = metrics.Gauge("foredraft_target_pages_used", "The target's KV pages that requests hold.")
        self._pages = metrics.Gauge("foredraft_target_pages", "The target's KV pages.")

        self._first_token = metrics.Histogram(
            "foredraft_time_to_first_token_seconds", "From joining the queue to the first token.", _REQUEST_BUCKETS
        )
        self._per_token = metrics.Histogram(
            "foredraft_time_per_output_token_seconds", "A request's mean time for each later token.", _TOKEN_BUCKETS
        )
        self._duration = metrics.Histogram(
            "foredraft_request_duration_seconds", "From joining the queue to completing.", _REQUEST_BUCKETS
        )

    def refuse(self, reason: RefusalReason) -> None:
        self._refused.add(1, reason)
        self._tenant_refused.add(1, CALLER.get().name)
        log_refusal(reason, CALLER.get().name)

    def open(self, request: Request) -> None:
        self._records[request.id] = RequestRecord(request, call_id(), CALLER.get().name, self._clock())

    def absorb(self, delta: Delta) -> None:
        if (record := self._records.get(delta.request_id)) is None:
            return
        before, had_tokens = record.stats, record.tokens > 0
        record.absorb(delta, self._clock())
        if not had_tokens and (seconds := record.time_to_first_token) is not None:
            self._first_token.observe(seconds)
            self._prompt.add(len(record.request.prompt))
            self._tenant_prompt.add(len(record.request.prompt), record.tenant)
            self._cached.add(record.cached_tokens)
        if record.request.claim:
            self._audited.add(len(delta.tokens))
        else:
            self._tenant_generated.add(len(delta.tokens), record.tenant)
            for token in delta.tokens:
                self._generated.add(1, token.origin.value)
        self._drafted.add(record.stats.drafted_tokens - before.drafted_tokens)
        self._passes.add(record.stats.target_passes - before.target_passes)
        self._ready.add(record.stats.ready_windows - before.ready_windows)
        if delta.finish:  # An error is a failure only if no stop string came before it, which is not known yet.
            self.close(delta.request_id, Outcome.COMPLETED)

    def close(self, request_id: str, outcome: Outcome) -> None:
        """Count and log the end of a request. Only its first outcome counts."""
        if (record := self._records.pop(request_id, None)) is None:
            return
        now = self._clock()
        self._requests.add(1, outcome.value)
        self._tenant_requests.add(1, record.tenant)
        if outcome == Outcome.COMPLETED and not record.request.claim:
            self._duration.observe(now - record.opened)
        if (seconds := record.time_per_output_token) is not None:
            self._per_token.observe(seconds)
        log_request(record, outcome, now)

    def publish(self, target: Actor, drafter: Actor | None, pages: int, running: int, queued: int) -> None:
        """Hand Ray the gauges, and all that was tallied since the last call."""
        for actor in filter(None, (target, drafter)):
            self._count_work(actor)
            self._up.set(int(actor.up), {"actor": actor.role})
        self._running.set(running)
        self._queued.set(queued)
        self._pages_used.set(target.report.pages_used)
        self._pages.set(pages)
        for tally in self._tallies:
            tally.publish()

    def _count_work(self, actor: Actor) -> None:
        """Tally what an actor's totals have gained since they were last counted."""
        incarnation, before = self._reports.get(actor.role, (0, Report()))
        self._restarts.add(actor.incarnation - incarnation, actor.role)
        if actor.incarnation != incarnation:  # Its totals began again.
            before = Report()
        report = actor.report
        self._reports[actor.role] = actor.incarnation, report
        self._busy.add(report.busy_seconds - before.busy_seconds, actor.role)
        _add_by_position(self._judged, report.judged, before.judged)
        _add_by_position(self._kept, report.kept, before.kept)


def _add_by_position(tally: _Tally, totals: tuple[int, ...], counted: tuple[int, ...]) -> None:
    for position, (total, earlier) in enumerate(zip_longest(totals, counted, fillvalue=0), 1):
        tally.add(total - earlier, str(position))
