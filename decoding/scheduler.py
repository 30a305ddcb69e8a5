"""The target's decisions: what goes into the next pass, and what its verdicts mean.

A step is `plan`, `sync`, run the model, `record`. Modes differ only in the `Order` that the controller writes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count
from math import inf
from typing import Any

from foredraft.decoding.admission import Admission
from foredraft.decoding.batch import Segment
from foredraft.decoding.controller import Controller, reaches
from foredraft.decoding.liaison import Liaison
from foredraft.decoding.output import Delta, Token
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import Drafts, Guess, Order, Sync
from foredraft.decoding.request import Mode, Request
from foredraft.decoding.sequence import Sequence

# How long a request that asked for drafts waits for them before the target goes on alone.
DEADLINE_SECONDS = 1.0
PROPOSAL_DEADLINE_SECONDS = 5.0  # Longer, where going on alone changes the text.
# How long a pass with prefill may take: with streams waiting for it, and without.
CHUNK_SECONDS_BUSY, CHUNK_SECONDS_IDLE = 0.4, 1.5
CHUNK_ROWS = (16, 512)


@dataclass(frozen=True)
class Job:
    """One request's part of a pass. Output i is judged against proposal i, if there is one."""

    sequence: Sequence
    segment: Segment
    proposals: tuple[Guess, ...] = ()


Verdict = list[Token] | str  # The tokens up to the first that is not the next one fed, or why the request failed.


class Scheduler:
    def __init__(self, pool: PagePool, controller: Controller, max_running: int, incarnation: int = 0) -> None:
        self.pool = pool
        self.controller = controller
        self.admission = Admission(pool, max_running)
        self.liaison = Liaison(incarnation)
        self._keys = count()
        self._retry_at = inf
        self._idle_since: float | None = None  # Since when the target has been waiting for drafts.

    @property
    def wake_at(self) -> float:
        """After `plan` found nothing to run: when to ask again, if no message comes first."""
        return min(self._retry_at, self.liaison.resend_at)

    def submit(self, request: Request, output: Iterable[int], sampler: Any) -> None:
        """`output` is what the request already has, if it is being resumed."""
        self.cancel(request.id)
        self.admission.add(Sequence(next(self._keys), request, output, sampler, self.pool))

    def cancel(self, request_id: str) -> None:
        self.admission.remove(request_id)

    def receive(self, message: Drafts, now: float) -> None:
        if self.liaison.receive(message, self.admission.running.values(), now):
            self.controller.pace = message.pace

    def plan(self, now: float) -> list[Job]:
        self.admission.make_room()
        self.admission.admit()
        self._write_orders(now)
        running = self.admission.running.values()
        for sequence in running:
            sequence.count_cached(sequence.table.reuse())  # A twin may have computed the same text meanwhile.
        lines = {sequence: self._line(sequence) for sequence in running if not sequence.prefilling}
        jobs = self._prefill_jobs([sequence for sequence in running if sequence.prefilling], busy=bool(lines))

        deadlines = {sequence: self._deadline(sequence, line) for sequence, line in lines.items()}
        late = {sequence: deadline for sequence, deadline in deadlines.items() if now < deadline}
        ready = {s: line for s, line in lines.items() if s not in late or not _sits_out(s, line)}
        if not jobs and (until := self._hold_until(lines, late, ready, now)) > now:
            self._retry_at = until
            self._idle_since = (now if self._idle_since is None else self._idle_since) if lines else None
            return []

        if not jobs and (drafted := [line for s, line in ready.items() if s.order and s.order.floors]):
            self.controller.observe_wait(0 if self._idle_since is None else now - self._idle_since, drafted)
        self._idle_since = None
        counts = self.controller.trim(ready, other_rows=sum(len(job.segment.tokens) for job in jobs))
        return [*(self._verify_job(sequence, line[: counts[sequence]]) for sequence, line in ready.items()), *jobs]

    def sync(self, jobs: list[Job], now: float) -> Sync | None:
        """What to tell the drafter, given the pass that is about to run."""
        windows = {job.sequence: tuple(job.segment.tokens[job.sequence.table.pending :]) for job in jobs}
        orders = {}
        for sequence in self.admission.running.values():
            if not (order := sequence.order) or not order.floors:
                continue
            if sequence.prefilling and not sequence.needs_proposals:  # Its next token will be the target's alone.
                order = replace(order, verifying=())
            elif order.branches and sequence in windows and not sequence.prefilling:
                order = replace(order, verifying=windows[sequence])
            orders[sequence] = order
        return self.liaison.sync(orders, now)

    def record(self, jobs: list[Job], verdicts: list[Verdict], seconds: float) -> list[Delta]:
        rows = None if any(job.sequence.prefilling for job in jobs) else sum(job.segment.outputs for job in jobs)
        self.controller.observe_pass(rows, seconds)
        deltas = []
        for job, verdict in zip(jobs, verdicts, strict=True):
            sequence = job.sequence
            if isinstance(verdict, str):
                deltas.append(Delta(sequence.request.id, (), sequence.stats, error=verdict))
            elif verdict:
                deltas.append(self._commit(job, verdict))
            else:
                sequence.table.advance(job.segment.start + len(job.segment.tokens))
        for delta in deltas:
            if delta.last:
                self.admission.remove(delta.request_id)
        return deltas

    def _commit(self, job: Job, tokens: list[Token]) -> Delta:
        sequence, stats = job.sequence, job.sequence.stats
        # All that was offered counts as evidence, not only what was verified, or trimming would flatter the drafter.
        for guess, token in zip(sequence.proposals(), tokens, strict=False):
            self.controller.observe_proposal(sequence, guess.token == token.id)
        sequence.tokens += [token.id for token in tokens]
        sequence.table.advance(len(sequence.tokens) - 1)
        sequence.table.shrink(len(sequence.tokens))
        sequence.order = None
        stats.target_passes += 1
        stats.drafted_tokens += len(job.proposals)
        stats.ready_windows += bool(job.proposals) and sequence.found_ready
        return Delta(sequence.request.id, tuple(tokens), replace(stats), sequence.finish)

    def _write_orders(self, now: float) -> None:
        running = self.admission.running.values()
        if fresh := [sequence for sequence in running if sequence.order is None]:
            self.controller.review(running)
        for sequence in fresh:
            room = min(
                sequence.remaining - (not sequence.needs_proposals),  # The last token needs no draft.
                self.liaison.context_length + 1 - len(sequence.tokens),
            )
            sequence.order = self.controller.order(sequence, max(room, 0))
            sequence.waiting_since = now
            sequence.found_ready = bool(sequence.order.branches and sequence.proposals())

    def _line(self, sequence: Sequence) -> list[Guess]:
        return sequence.proposals()[: len((sequence.order or Order()).floors)]

    def _deadline(self, sequence: Sequence, line: list[Guess]) -> float:
        """Until when the rest of this request's window is expected; in the past if no more is to come."""
        order, draft = sequence.order or Order(), sequence.draft
        if not self.liaison.context_length or not order.wants_more(len(line), reaches(line)[-1]):
            return -inf
        if line and line[-1].token in sequence.request.end_tokens:
            return -inf
        if draft and draft.stuck and draft.anchor == len(sequence.tokens):
            return -inf
        since = min(sequence.waiting_since, self.liaison.unanswered_since)
        if sequence.needs_proposals:
            return since + PROPOSAL_DEADLINE_SECONDS
        if sequence.mode != Mode.AUTO:
            return since + DEADLINE_SECONDS
        return -inf if draft and draft.backlog else since + self.controller.patience(sequence)

    def _hold_until(
        self,
        lines: dict[Sequence, list[Guess]],
        late: dict[Sequence, float],
        ready: dict[Sequence, list[Guess]],
        now: float,
    ) -> float:
        """Until when to run nothing at all."""
        if all(sequence in late and sequence.mode != Mode.AUTO and not line for sequence, line in ready.items()):
            return min(late.values(), default=inf)  # There is only work that was asked to be done with drafts.
        # Everybody pays for this wait, so it is short whatever a request's own deadline.
        ends = {s: min(deadline, s.waiting_since + self.controller.patience(s)) for s, deadline in late.items()}
        soon = {sequence: end for sequence, end in ends.items() if now < end}
        return min(soon.values()) if soon and self.controller.worth_waiting(lines, soon) else now

    def _verify_job(self, sequence: Sequence, proposals: list[Guess]) -> Job:
        length = len(sequence.tokens)
        while not sequence.table.reserve(length + len(proposals)) and len(proposals) > sequence.needs_proposals:
            proposals.pop()  # A window is not worth a preemption.
        window = [guess.token for guess in proposals]
        if window and (sequence.needs_proposals or window[-1] in sequence.request.end_tokens):
            window.pop()  # Nothing would be taken from the row after it.
        segment = Segment([sequence.tokens[-1], *window], length - 1, sequence.table.pages, len(window) + 1)
        return Job(sequence, segment, tuple(proposals))

    def _prefill_jobs(self, sequences: list[Sequence], busy: bool) -> list[Job]:
        """The shortest prompts go first. Every other pass the oldest does, so that a huge one gets its turn too."""
        if not sequences:
            return []
        budget = self.controller.costs.rows_within(CHUNK_SECONDS_BUSY if busy else CHUNK_SECONDS_IDLE, *CHUNK_ROWS)
        oldest = sequences[0] if self.controller.passes % 2 else None
        jobs = []
        for sequence in sorted(sequences, key=lambda sequence: (sequence is not oldest, sequence.table.pending)):
            if not budget:
                break
            table = sequence.table
            # Under a rule that wants a proposal, the last token waits for one like any other.
            rows = min(budget, table.pending - sequence.needs_proposals)
            chunk = sequence.tokens[table.computed : table.computed + rows]
            jobs.append(Job(sequence, Segment(chunk, table.computed, table.pages, int(rows == table.pending))))
            budget -= rows
        return jobs


def _sits_out(sequence: Sequence, line: list[Guess]) -> bool:
    """Whether a request whose window is still being drafted skips a pass, rather than joining it with what it has."""
    return sequence.mode == Mode.SERIAL or (sequence.needs_proposals and not line)
