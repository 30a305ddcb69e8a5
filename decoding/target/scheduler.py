"""The target's decisions: what goes into the next pass, and what its verdicts mean.

One step of the target's loop is

    jobs = scheduler.plan(now)                            # Empty: sleep until `wake_at`, or until a message comes.
    sync = scheduler.sync(jobs, now)                      # These two come before the pass or during it. The drafter
    scheduler.anticipate(jobs)                            # then works while the target does.
    verdicts = verify(runner, jobs)                       # The model runs.
    deltas = scheduler.record(jobs, verdicts, seconds)
"""

from collections.abc import Iterable
from itertools import count
from typing import Any

from foredraft.decoding.control.controller import Controller
from foredraft.decoding.output import Delta, Stats, Token
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DraftParams, Drafts, Sync
from foredraft.decoding.request import MAX_DRAFT_TOKENS, Request
from foredraft.decoding.target.admission import Admission
from foredraft.decoding.target.channel import DrafterChannel, ReadFeatures
from foredraft.decoding.target.job import Job, Verdict, plain_job, prefill_job, verify_job
from foredraft.decoding.target.sequence import Sequence
from foredraft.decoding.target.waiting import DraftWaiter
from foredraft.decoding.window import Window


class Scheduler:
    """Continuous batching with chunked prefill, in which a decoding request brings a window of drafts."""

    def __init__(
        self,
        pool: PagePool,
        controller: Controller,
        max_running: int,
        vocab_size: int,
        incarnation: int = 0,
        read_features: ReadFeatures | None = None,
    ) -> None:
        self.pool = pool
        self.controller = controller
        self.admission = Admission(pool, max_running)
        self.channel = DrafterChannel(incarnation, read_features)
        # For the metrics: how many proposals were judged, and how many kept, by their index in the window.
        self.judged = [0] * MAX_DRAFT_TOKENS
        self.kept = [0] * MAX_DRAFT_TOKENS
        self._waiter = DraftWaiter(controller, self.channel)
        self._vocab_size = vocab_size
        self._keys = count()
        self._last_pass_was_urgent = False
        self._anticipated: dict[Sequence, DraftParams] = {}  # For each request that ran during the last pass.
        self._offers: dict[Sequence, Window] = {}  # What the last pass was chosen from.

    @property
    def wake_at(self) -> float:
        """When to call `plan` again after it found nothing to run, if no message comes first."""
        return min(self._waiter.retry_at, self.channel.resend_at)

    def submit(self, request: Request, output: Iterable[int], sampler: Any) -> None:
        """Queue a request, in place of any with its id. `output` is what it already has, if it is being resumed."""
        self.cancel(request.id)
        self.admission.add(Sequence(next(self._keys), request, output, sampler, self.pool))

    def cancel(self, request_id: str) -> None:
        self.admission.remove(request_id)

    def receive(self, message: Drafts, now: float, link_seconds: float = 0.0) -> None:
        """Take in the drafter's message, unless it is outdated. `link_seconds` is the network's round trip."""
        if self.channel.receive(message, self.admission.running.values(), now):
            self.controller.estimates.observe_drafter(message.traits, message.costs, link_seconds)

    def plan(self, now: float) -> list[Job]:
        """The jobs of the next pass, with their pages reserved. Empty if there is no work, or it waits for drafts."""
        self.admission.make_room()
        self.admission.admit()
        self._renew_draft_params(now)
        prefilling: list[Sequence] = []
        decoding: list[Sequence] = []
        for sequence in self.admission.running.values():
            sequence.count_cached(sequence.table.reuse())  # Another request may have computed the same text meanwhile.
            (prefilling if sequence.prefilling else decoding).append(sequence)
        urgent = [sequence for sequence in prefilling if sequence.request.urgent]
        # A full batch would make each of its chunks small and slow. The others still get every second pass.
        self._last_pass_was_urgent = bool(urgent) and not self._last_pass_was_urgent
        if self._last_pass_was_urgent:
            self._waiter.stop_waiting()
            return self._prefill_jobs(urgent, beside_streams=False)
        prefills = self._prefill_jobs(prefilling, beside_streams=bool(decoding))
        return self._verify_jobs(decoding, sum(job.rows for job in prefills), now) + prefills

    def sync(self, jobs: list[Job], now: float) -> Sync | None:
        """What to tell the drafter, given the pass that is about to run. None if it knows all of that."""
        verified = {job.sequence: job for job in jobs if not job.prefill}
        wanted = {}
        for sequence in self.admission.running.values():
            params = sequence.draft_params
            if not params.thresholds:
                continue
            if sequence.prefilling and not sequence.needs_proposals:  # Its next token will be the target's alone.
                params = params._replace(verifying={})
            elif params.max_branches and (job := verified.get(sequence)):
                params = params._replace(verifying=job.window.as_tree(depth=job.segment.outputs - 1))
            wanted[sequence] = params
        return self.channel.sync(wanted, now)

    def anticipate(self, jobs: list[Job]) -> None:
        """Decide now how to draft after the pass, which its verdicts hardly change. It only saves `plan` time."""
        if jobs and not any(job.prefill for job in jobs):
            self._anticipated = self._review(self.admission.running.values())

    def record(self, jobs: list[Job], verdicts: list[Verdict], seconds: float) -> list[Delta]:
        """Apply the verdicts of a pass that took `seconds`. Returns a delta for each request that grew or failed."""
        has_prefill = any(job.prefill for job in jobs)
        self.controller.estimates.observe_pass(sum(job.rows for job in jobs), seconds, has_prefill)
        if has_prefill:
            self.admission.reconsider()  # What it published may be the prefix of a prompt that did not fit.
        deltas = []
        for job, verdict in zip(jobs, verdicts, strict=True):
            sequence = job.sequence
            job.release_forks([] if isinstance(verdict, str) else verdict)
            if isinstance(verdict, str):
                deltas.append(Delta(sequence.request.id, (), sequence.stats, error=verdict))
            elif verdict:
                deltas.append(self._commit(job, verdict))
            else:  # A chunk in mid-prompt.
                sequence.table.advance(job.segment.end)
        for delta in deltas:
            if delta.last:
                self.admission.remove(delta.request_id)
        return deltas

    def _renew_draft_params(self, now: float) -> None:
        """Decide how to draft the next window of each request that is new or has just had a verdict."""
        running = self.admission.running.values()
        due = [sequence for sequence in running if sequence.needs_draft_params]
        anticipated, self._anticipated = self._anticipated, {}
        if not due:
            return
        batch_is_unchanged = anticipated.keys() == set(running)
        reviewed = anticipated if batch_is_unchanged else self._review(due)
        for sequence in due:
            # The last token can come from the row after a window, unless the rule needs a proposal for it too.
            useful = sequence.remaining if sequence.needs_proposals else sequence.remaining - 1
            within_drafters_context = self.channel.context_length + 1 - len(sequence.tokens)
            room = 0 if sequence.undrafted else max(min(useful, within_drafters_context), 0)
            params = reviewed[sequence]
            if room < len(params.thresholds):
                params = params._replace(thresholds=params.thresholds[:room])
            sequence.draft_params, sequence.needs_draft_params = params, False
            sequence.waiting_since = now
            sequence.window_was_ready = bool(params.max_branches and sequence.next_guesses())

    def _review(self, sequences: Iterable[Sequence]) -> dict[Sequence, DraftParams]:
        """Have the controller look at all running requests, and return how it would draft for each of these."""
        self.controller.review(self.admission.running.values())
        return {sequence: self.controller.overlap.draft_params(sequence) for sequence in sequences}

    def _prefill_jobs(self, sequences: list[Sequence], beside_streams: bool) -> list[Job]:
        """Chunks of prompts, up to the pass's budget of rows.

        The shortest prompts go first. In every other pass the oldest does, so that a huge one gets its turn too.
        """
        if not sequences:
            return []
        budget = self.controller.prefill_budget(beside_streams)
        favoured = sequences[0] if self.controller.estimates.passes % 2 else None
        jobs = []
        for sequence in sorted(sequences, key=lambda sequence: (sequence is not favoured, sequence.unread)):
            if not budget:
                break
            jobs.append(prefill_job(sequence, budget))
            budget -= jobs[-1].rows
        return jobs

    def _verify_jobs(self, sequences: list[Sequence], prefill_rows: int, now: float) -> list[Job]:
        """A job for each decoding request that joins this pass, with the drafts that are worth their rows."""
        if sequences and not any(sequence.draft_params.thresholds for sequence in sequences):
            self._offers = {}
            self._waiter.stop_waiting()
            return [plain_job(sequence) for sequence in sequences]
        self._offers = offers = {sequence: self._offer(sequence) for sequence in sequences}
        joining = self._waiter.select(offers, has_prefill=prefill_rows > 0, now=now)
        if not joining:
            return []
        windows = self.controller.fill_pass({sequence: offers[sequence] for sequence in joining}, prefill_rows)
        return [verify_job(sequence, window, self.pool) for sequence, window in windows.items()]

    def _offer(self, sequence: Sequence) -> Window:
        """The drafts that could be verified for the request now. One that is invalid ends its drafting."""
        if sequence.needs_proposals and self.controller.overlap.awaits_redraft(sequence):
            return Window()  # The next draft will propose otherwise, and choosing between the two would bias the text.
        window = sequence.drafted_window(len(sequence.draft_params.thresholds))
        if window.proposals and not window.is_valid(self._vocab_size, sequence.request.needs_distribution):
            sequence.stop_drafting()
            return Window()
        return window

    def _commit(self, job: Job, tokens: list[Token]) -> Delta:
        """Append a verdict's tokens to the text, and roll the cache back to them."""
        sequence, stats = job.sequence, job.sequence.stats
        if not job.prefill and (offer := self._offers.get(sequence)):
            self._count_acceptance(job, offer, tokens)
        sequence.tokens += [token.id for token in tokens]
        sequence.table.advance(len(sequence.tokens) - 1)
        sequence.table.shrink(len(sequence.tokens))
        sequence.needs_draft_params = True
        stats.target_passes += 1
        stats.drafted_tokens += len(job.window.proposals) + len(job.forks)
        if job.window.proposals and sequence.window_was_ready:
            stats.ready_windows += 1
        return Delta(sequence.request.id, tuple(tokens), Stats(**vars(stats)), sequence.finish)

    def _count_acceptance(self, job: Job, offer: Window, tokens: list[Token]) -> None:
        """Compare the proposals with the new tokens, up to the first that differs."""
        # The controller hears of all that was offered. If it heard only of what it had chosen to verify, which is the
        # likeliest part, it would overrate the drafter.
        for guess, token in zip(offer.proposals, tokens, strict=False):
            self.controller.estimates.observe_proposal(job.sequence, accepted=guess.token == token.id)
            if guess.token != token.id:
                break
        for index, (guess, token) in enumerate(zip(job.window.proposals, tokens, strict=False)):
            self.judged[index] += 1
            if guess.token != token.id:
                break
            self.kept[index] += 1
