"""How much to speculate. Every decision weighs expected tokens against seconds, at the current tokens per second."""

from collections.abc import Collection, Mapping
from itertools import accumulate
from statistics import fmean

from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.protocol import DrafterCosts, DraftParams, Guess
from foredraft.decoding.request import MAX_DRAFT_TOKENS, Mode
from foredraft.decoding.target.sequence import Sequence
from foredraft.decoding.window import Window

DEFAULT_WINDOW = 4  # For a request that names its mode but not its window.
ROUND_TRIP = 0.001  # Seconds to the drafter and back. An error here is made up for by the measured exposure.
HOPEFUL_ACCEPTANCE = 0.9
PREDICTED_ACCEPTANCE = 0.95
READING_COST = 1.5  # On shared cores the target loses more time than the drafter uses.
LEAST_CHANCE = (0.003, 0.02, 0.08)  # Of a branch: where it is free, shares the target's memory bus, or its cores.
# How long a pass may take, whatever was asked for; and how long, if streams have to wait for a prompt to be read.
LONGEST_PASS_SECONDS, BUSY_PREFILL_SECONDS = 1.5, 0.4
PASS_ROWS = (12, 512)
START_GAIN, STOP_GAIN = 1.1, 1.03  # Apart, because each start makes the drafter read the texts so far.


class Controller:
    def __init__(self, costs: CostTable, shares_device: bool) -> None:
        self.costs = costs
        self.pace = DrafterCosts()
        self.drafting = False  # For the requests that leave it to us.
        self.staggers = False  # Whether half of the requests are verified while the other half is drafted for.
        self._shares_device = shares_device  # Then every draft step is time taken from the target.
        self.passes = 0
        self._acceptance = DecayingMean()
        self._exposure = DecayingMean()  # The time that the target waits, as a share of the time that drafting takes.
        self._rate = 1 / costs(1)  # Tokens per second, all requests together.
        self._overhead = 0.0  # Seconds of waiting for each pass.
        self._prefill_slowdown = 1.0
        self._saving = 0.0  # Seconds for each token, against not drafting.
        self._batch = 1
        self._total_acceptance = 0.0

    def review(self, sequences: Collection[Sequence]) -> None:
        """Find the window that is best on average for this batch, and whether it beats not drafting."""
        self._batch = batch = len(sequences)
        drafted = [self._acceptance_of(sequence) for sequence in sequences if sequence.mode != Mode.OFF]
        self._total_acceptance = sum(drafted)
        plain = best = batch / self.costs(batch)
        overhead, best_window, tokens, acceptance = 0.0, 0, float(batch), fmean(drafted or [0])
        for window in range(1, (self.pace.block or MAX_DRAFT_TOKENS) + 1):
            tokens += len(drafted) * acceptance**window
            waited = self._exposed(self._drafting_seconds(window, len(drafted)))
            if (rate := tokens / (self.costs(batch + window * len(drafted)) + waited)) > best:
                best, overhead, best_window = rate, waited, window
        self.drafting = best > plain * (STOP_GAIN if self.drafting else START_GAIN)
        self._rate, self._overhead = (best, overhead) if self.drafting else (plain, 0.0)
        # A pass with a prompt in it has no rows to spare, so drafts for it would only take time from the target.
        crowded = self._shares_device and batch > 1 and any(sequence.prefilling for sequence in sequences)
        self._saving = 0.0 if crowded else 1 / plain - 1 / self._rate
        asked = sum(sequence.mode == Mode.PIPELINED for sequence in sequences) > 1
        self.staggers = bool(self.pace.block) and (asked or self._staggering_pays(best_window, len(drafted)))
        self.staggers &= any(sequence.mode in (Mode.AUTO, Mode.PIPELINED) for sequence in sequences)

    def order(self, sequence: Sequence, room: int) -> DraftParams:
        """`room` is how many more proposals can be of use."""
        mode, most = sequence.mode, sequence.request.speculation.max_draft_tokens
        if mode == Mode.OFF:
            return DraftParams()
        if mode == Mode.AUTO:
            thresholds = self._floors(sequence, min(room, most or MAX_DRAFT_TOKENS)) if self._pays(sequence) else []
            thresholds[:1] = [0.0] if sequence.needs_proposals and room else thresholds[:1]
        else:
            thresholds = [0.0] * min(room, most or min(self.pace.block, MAX_DRAFT_TOKENS) or DEFAULT_WINDOW)
        runs_ahead = mode == Mode.PIPELINED or (mode == Mode.AUTO and not self._shares_device)
        if not runs_ahead or self.pace.block:
            return DraftParams(tuple(thresholds))
        return DraftParams(tuple(thresholds), branches=self._branches(), least_chance=self._least_chance())

    def take_turns(self, offers: Mapping[Sequence, Window], late: Collection[Sequence]) -> dict[Sequence, Window]:
        """Which requests join this pass. A block drafter cannot run ahead, so it overlaps with other requests."""
        if not self.staggers:
            return dict(offers)
        drafted = [s for s in offers if s.order and s.order.thresholds and s.mode != Mode.SERIAL]
        turn = sorted((s for s in drafted if s not in late), key=lambda s: s.waiting_since)[: -(-len(drafted) // 2)]
        resting = set(drafted) - set(turn)
        return {sequence: offer for sequence, offer in offers.items() if sequence not in resting}

    def worth_waiting(self, offers: Mapping[Sequence, Window], late: Collection[Sequence]) -> bool:
        """Whether to hold the pass back for the windows of `late`, rather than run what is there now."""
        if self.staggers or self._shares_device:
            return not self.staggers
        rows = sum(1 + len(offer.proposals) for offer in offers.values())
        gain, steps = 0.0, 0
        for sequence in late:
            offer, acceptance = offers[sequence], self._acceptance_of(sequence)
            reach, length = offer.reaches()[-1], len(offer.proposals)
            while sequence.order and sequence.order.wants_more(length, reach):
                reach, length, rows = reach * acceptance, length + 1, rows + 1
                gain += max(reach - self._rate * (self.costs(rows) - self.costs(rows - 1)), 0)
            steps = max(steps, length - len(offer.proposals))
        return gain > self._rate * self._drafting_seconds(steps, len(late))

    def patience(self, sequence: Sequence) -> float:
        """Seconds after which a window that has not come is no longer worth holding a pass for."""
        window = len(sequence.order.thresholds) if sequence.order else 0
        return 0.02 + 2 * self._drafting_seconds(window + 1, self._batch)

    def trim(self, offers: Mapping[Sequence, Window], other_rows: int) -> dict[Sequence, Window]:
        """What to verify: the likeliest guesses of all requests, for as long as they pay for their rows."""
        windows, rows, tokens = {}, other_rows + len(offers), float(other_rows + len(offers))
        longest = max(self.costs.rows_within(LONGEST_PASS_SECONDS, *PASS_ROWS) // max(len(offers), 1) - 1, 1)
        extras: list[tuple[float, Sequence, int | None, Guess]] = []  # Each adds its chance to the expected tokens.
        for sequence, offer in offers.items():
            # A rule that wants a proposal everywhere gets no token from the row after its last one.
            lag, reaches = int(sequence.needs_proposals), offer.reaches()
            # A block's proposal that is left out now is replaced by another, so choosing among them would bias it.
            trimmed = sequence.mode == Mode.AUTO and not (lag and self.pace.block)
            given = min(lag if trimmed else longest, len(offer.proposals))
            windows[sequence] = Window(offer.proposals[:given])
            rows += max(given - lag, 0)
            tokens += sum(reaches[1 : given + 1 - lag])
            if not trimmed:
                continue
            extras += [
                (reaches[i + 1 - lag], sequence, None, offer.proposals[i]) for i in range(given, len(offer.proposals))
            ]
            if not lag:
                extras += [(reaches[i] * guess.confidence, sequence, i, guess) for i, guess in offer.runners_up]
        extras.sort(key=lambda extra: -extra[0])  # Stable, so nothing comes before the proposals that lead to it.
        totals = list(accumulate((extra[0] for extra in extras), initial=tokens))
        # A short pass now does not make the wait for the next window any shorter, so time is priced at the usual rate.
        rate = max(self._rate, tokens / (self.costs(rows) + self._overhead))
        best = max(range(len(totals)), key=lambda count: totals[count] - rate * self.costs(rows + count))
        for _, sequence, beside, guess in extras[:best]:
            if beside is None:
                windows[sequence].proposals.append(guess)
            else:
                windows[sequence].runners_up.append((beside, guess))
        return windows

    def prefill_rows(self, busy: bool) -> int:
        seconds = BUSY_PREFILL_SECONDS if busy else LONGEST_PASS_SECONDS
        return self.costs.rows_within(seconds / self._prefill_slowdown, *PASS_ROWS)

    def observe_pass(self, rows: int, seconds: float, prefill: bool) -> None:
        """A prompt's rows are kept out of the table: they need no logits, but cost more the deeper they lie."""
        self.passes += 1
        if prefill:
            self._prefill_slowdown = max(seconds / self.costs(rows), 1)
        else:
            self.costs.observe(rows, seconds)

    def observe_wait(self, seconds: float, offers: Collection[Window]) -> None:
        expected = self._drafting_seconds(max(len(offer.proposals) for offer in offers), len(offers))
        self._exposure.observe(min(seconds / expected, 10), self.passes)

    def observe_proposal(self, sequence: Sequence, kept: bool) -> None:
        self._acceptance.observe(kept, self.passes)
        sequence.acceptance.observe(kept, self.passes)

    def _acceptance_of(self, sequence: Sequence) -> float:
        overall = self._acceptance.estimate(HOPEFUL_ACCEPTANCE, 1, self.passes)
        return sequence.acceptance.estimate(
            PREDICTED_ACCEPTANCE if sequence.request.prediction else overall, 8, self.passes
        )

    def _drafting_seconds(self, steps: int, rows: int) -> float:
        return ROUND_TRIP + self.pace.seconds(steps, rows)

    def _staggering_pays(self, window: int, drafted: int) -> bool:
        """It hides the drafting, but reads the target's weights twice for each round."""
        if self._shares_device or not self.drafting or drafted < 2:
            return False
        rows = self._batch + window * drafted
        staggered = 2 * max(self.costs(rows / 2), self._drafting_seconds(window, -(-drafted // 2)))
        return staggered < self.costs(rows) + self._drafting_seconds(window, drafted)

    def _exposed(self, seconds: float) -> float:
        return seconds * self._exposure.estimate(1.0 if self._shares_device else 0.3, 2, self.passes)

    def _pays(self, sequence: Sequence) -> bool:
        """Whether the rest of the request can make up for the time that the drafter needs to read it."""
        free = not self._shares_device or sequence.draft or sequence.request.prediction
        unread = 0 if free else len(sequence.tokens) - sequence.stats.cached_tokens
        return self._saving * sequence.remaining > READING_COST * self.pace.read * unread

    def _floors(self, sequence: Sequence, most: int) -> list[float]:
        # One more token costs a draft step for sure, and a row of the pass only if the drafter is confident of it.
        acceptance = max(self._acceptance_of(sequence), 0.01)
        crowd = max(self._total_acceptance / acceptance, 1)  # The rows that all requests add for each of this one's.
        step = self._exposed(self.pace.step / min(crowd, self._batch) + self.pace.row) / acceptance
        step *= not self.pace.block  # The rest of a block comes with its first token.
        thresholds = []
        for length in range(most):
            row = (self.costs(self._batch + crowd * (length + 1)) - self.costs(self._batch + crowd * length)) / crowd
            if (floor := self._rate * (row + step)) > 1:
                break
            thresholds.append(floor)
        return thresholds

    def _branches(self) -> int:
        """As many rows as make a draft step twice as slow, shared among the requests."""
        return min(max(int(self.pace.step / max(self.pace.row, 1e-9) / self._batch), 2), 16)

    def _least_chance(self) -> float:
        """A drafter whose rows are not free is on a CPU, and shares the memory bus even if it has its own cores."""
        free, cheap, dear = LEAST_CHANCE
        row_share = self.pace.row / max(self.pace.step + self.pace.row, 1e-9)
        return dear if self._shares_device else cheap if row_share > 0.1 else free
