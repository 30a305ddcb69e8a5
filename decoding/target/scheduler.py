"""The target's decisions: what goes into the next pass, and what its verdicts mean.

A step is `plan`, `sync`, run the model, `record`. Modes differ only in the `DraftParams` that the controller writes.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from math import inf
from typing import Any

from foredraft.decoding.control.controller import Controller
from foredraft.decoding.output import Delta, Token
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DraftParams, Drafts, Sync
from foredraft.decoding.request import MAX_DRAFT_TOKENS, Mode, Request
from foredraft.decoding.target.admission import Admission
from foredraft.decoding.target.channel import DrafterChannel, ReadFeatures
from foredraft.decoding.target.job import Job, Verdict, prefill_job, verify_job
from foredraft.decoding.target.sequence import Sequence
from foredraft.decoding.window import Window

# How long a request that asked for drafts waits for them before the target goes on alone.
DEADLINE_SECONDS = 1.0
PROPOSAL_DEADLINE_SECONDS = 5.0  # Longer, where going on alone changes the text.


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        controller: Controller,
        max_running: int,
        incarnation: int = 0,
        read_features: ReadFeatures | None = None,
    ) -> None:
        self.pool = pool
        self.controller = controller
        self.admission = Admission(pool, max_running)
        self.channel = DrafterChannel(incarnation, read_features)
        self.judged, self.kept = [0] * MAX_DRAFT_TOKENS, [0] * MAX_DRAFT_TOKENS  # Proposals, by place in the window.
        self._keys = count()
        self._retry_at = inf
        self._awaited: set[Sequence] = set()  # Whose drafts the target is idle for, and since when.
        self._idle_since = 0.0

    @property
    def wake_at(self) -> float:
        """After `plan` found nothing to run: when to ask again, if no message comes first."""
        return min(self._retry_at, self.channel.resend_at)

    def submit(self, request: Request, output: Iterable[int], sampler: Any) -> None:
        """`output` is what the request already has, if it is being resumed."""
        self.cancel(request.id)
        self.admission.add(Sequence(next(self._keys), request, output, sampler, self.pool))

    def cancel(self, request_id: str) -> None:
        self.admission.remove(request_id)

    def receive(self, message: Drafts, now: float) -> None:
        if self.channel.receive(message, self.admission.running.values(), now):
            self.controller.pace = message.pace

    def plan(self, now: float) -> list[Job]:
        self.admission.make_room()
        self.admission.admit()
        self._write_orders(now)
        running = self.admission.running.values()
        for sequence in running:
            sequence.count_cached(sequence.table.reuse())  # A twin may have computed the same text meanwhile.
        decoding = [sequence for sequence in running if not sequence.prefilling]
        prefills = self._prefill_jobs([sequence for sequence in running if sequence.prefilling], busy=bool(decoding))
        windows = self._windows(decoding, sum(job.rows for job in prefills), now)
        return [*(verify_job(sequence, window, self.pool) for sequence, window in windows.items()), *prefills]

    def sync(self, jobs: list[Job], now: float) -> Sync | None:
        """What to tell the drafter, given the pass that is about to run."""
        windows = {j.sequence: j.window.as_tree(j.segment.outputs - 1) for j in jobs if not j.prefill}
        orders = {}
        for sequence in self.admission.running.values():
            if not (order := sequence.order) or not order.thresholds:
                continue
            if sequence.prefilling and not sequence.needs_proposals:  # Its next token will be the target's alone.
                order = replace(order, verifying={})
            elif order.branches and sequence in windows:
                order = replace(order, verifying=windows[sequence])
            orders[sequence] = order
        return self.channel.sync(orders, now)

    def record(self, jobs: list[Job], verdicts: list[Verdict], seconds: float) -> list[Delta]:
        prefill = any(job.prefill for job in jobs)
        self.controller.observe_pass(sum(job.rows for job in jobs), seconds, prefill)
        if prefill:
            self.admission.reconsider()  # What it published may be the prefix of a prompt that did not fit.
        deltas = []
        for job, verdict in zip(jobs, verdicts, strict=True):
            sequence = job.sequence
            job.settle([] if isinstance(verdict, str) else verdict, self.pool)
            if isinstance(verdict, str):
                deltas.append(Delta(sequence.request.id, (), sequence.stats, error=verdict))
            elif verdict:
                deltas.append(self._commit(job, verdict))
            else:
                sequence.table.advance(job.segment.end)
        for delta in deltas:
            if delta.last:
                self.admission.remove(delta.request_id)
        return deltas

    def _commit(self, job: Job, tokens: list[Token]) -> Delta:
        sequence, stats = job.sequence, job.sequence.stats
        # All that was offered counts as evidence, not only what was verified, or trimming would flatter the drafter.
        for guess, token in zip(sequence.offer(len(tokens)).proposals, tokens, strict=False):
            self.controller.observe_proposal(sequence, guess.token == token.id)
            if guess.token != token.id:
                break
        for place, (guess, token) in enumerate(zip(job.window.proposals, tokens, strict=False)):
            self.judged[place] += 1
            if guess.token != token.id:
                break
            self.kept[place] += 1
        sequence.tokens += [token.id for token in tokens]
        sequence.table.advance(len(sequence.tokens) - 1)
        sequence.table.shrink(len(sequence.tokens))
        sequence.order = None
        stats.target_passes += 1
        stats.drafted_tokens += len(job.window.proposals) + len(job.forks)
        stats.ready_windows += bool(job.window.proposals) and sequence.found_ready
        return Delta(sequence.request.id, tuple(tokens), replace(stats), sequence.finish)

    def _write_orders(self, now: float) -> None:
        running = self.admission.running.values()
        if fresh := [sequence for sequence in running if sequence.order is None]:
            self.controller.review(running)
        for sequence in fresh:
            room = min(
                sequence.remaining - (not sequence.needs_proposals),  # The last token needs no draft.
                self.channel.context_length + 1 - len(sequence.tokens),
            )
            sequence.order = self.controller.order(sequence, max(room, 0))
            sequence.waiting_since = now
            sequence.found_ready = bool(sequence.order.branches and sequence.offer(1).proposals)

    def _windows(self, sequences: list[Sequence], prefill_rows: int, now: float) -> dict[Sequence, Window]:
        """What each request puts into this pass. Nothing at all, if the pass is better held back for drafts."""
        at_hand = {
            sequence: sequence.offer(len((sequence.order or DraftParams()).thresholds)) for sequence in sequences
        }
        # The rest of an earlier block is better than nothing, but no reason not to wait for the next.
        offers = {sequence: Window() if sequence.awaits_block else offer for sequence, offer in at_hand.items()}
        deadlines = {sequence: self._deadline(sequence, offer) for sequence, offer in offers.items()}
        late = {sequence: deadline for sequence, deadline in deadlines.items() if now < deadline}
        turn = self.controller.take_turns(offers, late)
        ready = {s: offer for s, offer in turn.items() if s not in late or not _sits_out(s, offer)}
        if not prefill_rows and (until := self._hold_until(offers, late, ready, now)) > now:
            self._retry_at = until
            self._idle_since = self._idle_since if self._awaited else now
            self._awaited = set(late)
            return {}

        drafted = [offer for sequence, offer in ready.items() if offer.proposals or sequence in self._awaited]
        if drafted and not prefill_rows:
            self.controller.observe_wait(now - self._idle_since if self._awaited else 0, drafted)
        self._awaited = set()
        return self.controller.trim({sequence: at_hand[sequence] for sequence in ready}, prefill_rows)

    def _deadline(self, sequence: Sequence, offer: Window) -> float:
        """Until when the rest of this request's window is expected; in the past if no more is to come."""
        order, draft = sequence.order or DraftParams(), sequence.draft
        if not self.channel.context_length or not order.wants_more(len(offer.proposals), offer.reaches()[-1]):
            return -inf
        if offer.proposals and offer.proposals[-1].token in sequence.request.end_tokens:
            return -inf
        if draft and draft.stuck and draft.anchor == len(sequence.tokens):
            return -inf
        since = min(sequence.waiting_since, self.channel.unanswered_since)
        if sequence.needs_proposals:
            return since + PROPOSAL_DEADLINE_SECONDS
        if sequence.mode != Mode.AUTO:
            return since + DEADLINE_SECONDS
        return -inf if draft and draft.backlog else since + self.controller.patience(sequence)

    def _hold_until(
        self,
        offers: dict[Sequence, Window],
        late: dict[Sequence, float],
        ready: dict[Sequence, Window],
        now: float,
    ) -> float:
        """Until when to run nothing at all."""
        if all(
            sequence in late and sequence.mode != Mode.AUTO and not offer.proposals for sequence, offer in ready.items()
        ):
            return min(late.values(), default=inf)  # There is only work that was asked to be done with drafts.
        # Everybody pays for this wait, so it is short whatever a request's own deadline.
        ends = {s: min(deadline, s.waiting_since + self.controller.patience(s)) for s, deadline in late.items()}
        soon = {sequence: end for sequence, end in ends.items() if now < end}
        return min(soon.values()) if soon and self.controller.worth_waiting(offers, soon) else now

    def _prefill_jobs(self, sequences: list[Sequence], busy: bool) -> list[Job]:
        """The shortest prompts go first. Every other pass the oldest does, so that a huge one gets its turn too."""
        if not sequences:
            return []
        budget = self.controller.prefill_rows(busy)
        oldest = sequences[0] if self.controller.passes % 2 else None
        jobs = []
        for sequence in sorted(sequences, key=lambda sequence: (sequence is not oldest, sequence.unread)):
            if budget:
                jobs.append(prefill_job(sequence, budget))
                budget -= jobs[-1].rows
        return jobs


def _sits_out(sequence: Sequence, offer: Window) -> bool:
    """Whether a request whose window is still being drafted skips a pass, rather than joining it with what it has."""
    return sequence.mode == Mode.SERIAL or (sequence.needs_proposals and not offer.proposals)
