"""The choice of windows: whether to draft, how far, and which of the drafts to verify.

Every choice uses one exchange rate. If the batch makes r tokens a second, then t seconds cost r * t tokens. So a guess
is worth a row of a pass, or a step of the drafter, if its chance of giving a token is above r times that time.
"""

from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from math import ceil, inf
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from foredraft.decoding.control.estimates import Estimates
from foredraft.decoding.control.view import SequenceT, SequenceView
from foredraft.decoding.protocol import DraftParams, Guess
from foredraft.decoding.request import MAX_DRAFT_TOKENS, Mode
from foredraft.decoding.window import Window

DEFAULT_WINDOW = 4  # For a request that names its mode but not its window.
# Drafting starts at the first speed-up and stops at the second. They lie apart because each start makes the drafter
# read the texts so far.
START_SPEEDUP, STOP_SPEEDUP = 1.1, 1.03
STEPS_PER_PASS = 3  # That a drafter needs to stay ahead. With fewer, most drafts are stale when they come.
MIN_REACH = 4  # Requests. Fewer have more branches each, and so make each request seem dearer than it is.
MIN_SHARE_IN_REACH = 1 / 3  # Of a batch. Drafts for fewer gain less than their messages and bookkeeping cost.
READING_PENALTY = 1.5  # While the drafter reads a prompt on shared cores, the target loses more time than it uses.
MAX_PASS_SECONDS = 1.5  # Windows and prompts are cut to fit this, whatever was asked for.
MIN_ROW_BUDGET, MAX_ROW_BUDGET = 12, 512  # The bounds of a limit on rows that is derived from a limit on time.


class Forecast(NamedTuple):
    """How the running requests are expected to fare, if all that may be drafted for get the one best window."""

    batch_size: int = 1
    drafted: Collection[SequenceView] = ()  # The requests that may be drafted for.
    total_acceptance: float = 0.0  # The sum of their acceptances.
    window: int = 0  # The best length; 0 if none beats plain decoding.
    drafting: bool = False  # Whether it wins by enough to draft for the requests in the mode auto.
    # These follow from that decision.
    tokens_per_second: float = 0.0  # Of all requests together: the exchange rate.
    wait_seconds: float = 0.0  # For drafts, before each pass.
    seconds_saved_per_token: float = 0.0  # Against plain decoding.


def forecast_batch(estimates: Estimates, sequences: Collection[SequenceView], was_drafting: bool) -> Forecast:
    """Find the window that gives this batch the most tokens a second, and whether that beats plain decoding."""
    batch_size = len(sequences)
    drafted = _within_drafters_reach(estimates, sequences)
    acceptances = [estimates.acceptance(sequence) for sequence in drafted]
    num_drafted, acceptance, wait_ratio = len(acceptances), fmean(acceptances or [0]), estimates.wait_ratio()

    plain_rate = batch_size / estimates.pass_seconds(batch_size)
    best_rate, best_wait, best_window = plain_rate, 0.0, 0
    rate_without_waits = plain_rate
    tokens = float(batch_size)  # Expected of a pass: one for each request, and each proposal's chance.
    for window in range(1, (estimates.traits.max_window or MAX_DRAFT_TOKENS) + 1):
        tokens += num_drafted * acceptance**window
        seconds = estimates.pass_seconds(batch_size + window * num_drafted)
        wait = estimates.drafting_seconds(window, num_drafted) * wait_ratio
        rate_without_waits = max(rate_without_waits, tokens / seconds)
        if (rate := tokens / (seconds + wait)) > best_rate:
            best_rate, best_wait, best_window = rate, wait, window

    # A target whose drafter runs ahead waits only when that pays, so its waits are no reason to stop drafting.
    achievable = rate_without_waits if estimates.can_run_ahead_freely else best_rate
    drafting = achievable > plain_rate * (STOP_SPEEDUP if was_drafting else START_SPEEDUP)
    rate, wait = (best_rate, best_wait) if drafting else (plain_rate, 0.0)
    # A pass with a prompt in it has no rows to spare, so drafts for it would only take time from the target.
    crowded = estimates.shares_device and batch_size > 1 and any(sequence.prefilling for sequence in sequences)
    saved = 1 / plain_rate - 1 / achievable if drafting and not crowded else 0.0
    return Forecast(batch_size, set(drafted), sum(acceptances), best_window, drafting, rate, wait, saved)


def _within_drafters_reach(estimates: Estimates, sequences: Collection[SequenceView]) -> list[SequenceView]:
    """The requests that allow drafting, or as many as a drafter that runs ahead can keep pace with: its *reach*.

    Those that insist come first. The oldest follow, so the choice seldom changes and few texts are read in vain.
    """
    allowed = [sequence for sequence in sequences if sequence.mode != Mode.OFF]
    costs = estimates.drafter_costs
    if not (estimates.can_run_ahead_freely and costs.per_request):
        return allowed
    # Even a drafter that is too slow for that many steps may take on requests until a step takes twice as long.
    spare_seconds = max(estimates.pass_seconds(len(sequences)) / STEPS_PER_PASS - costs.per_step, costs.per_step)
    insisting = [each for each in allowed if _insists(each)]
    others = [each for each in allowed if not _insists(each)]
    reach = max(ceil(spare_seconds / costs.per_request), MIN_REACH)
    if reach < (least := MIN_SHARE_IN_REACH * len(sequences)):
        if not estimates.doubts_request_cost:
            return insisting
        reach = ceil(least)  # A trial, without which one slow spell would end drafting for as long as the load lasts.
    return insisting + others[: max(reach - len(insisting), 0)]


def _insists(sequence: SequenceView) -> bool:
    """Whether the request has asked for drafts in some way, rather than left that to the controller."""
    return sequence.mode != Mode.AUTO or sequence.needs_proposals or bool(sequence.request.prediction)


def choose_window(estimates: Estimates, forecast: Forecast, sequence: SequenceView, runs_ahead: bool) -> DraftParams:
    """How far to draft a request's next window, if there is room for the longest."""
    if sequence not in forecast.drafted:
        return DraftParams()
    asked = sequence.request.speculation.max_draft_tokens
    if sequence.mode != Mode.AUTO:
        default = min(estimates.traits.max_window or DEFAULT_WINDOW, MAX_DRAFT_TOKENS)
        return DraftParams((0.0,) * (asked or default))

    step_price = _step_price(estimates, forecast, sequence)
    # Running ahead, a step is free, unless the target waits for it. Otherwise it is hidden as far as was measured.
    always, while_waiting = (0.0, step_price) if runs_ahead else (step_price * estimates.wait_ratio(), 0.0)
    thresholds: tuple[float, ...] = ()
    if _repays_reading(estimates, forecast, sequence):
        thresholds = _break_even_thresholds(estimates, forecast, sequence, always, asked or MAX_DRAFT_TOKENS)
    if sequence.needs_proposals:
        thresholds = (-inf, *thresholds[1:])  # Its rule needs the first proposal, whatever that costs.
    return DraftParams(thresholds, price_of_waiting=while_waiting)


def _repays_reading(estimates: Estimates, forecast: Forecast, sequence: SequenceView) -> bool:
    """Whether drafting saves more on the rest of the request than the target loses while the drafter reads its text."""
    must_read_on_targets_time = estimates.shares_device and not sequence.draft and not sequence.request.prediction
    unread = len(sequence.tokens) - sequence.stats.cached_tokens if must_read_on_targets_time else 0
    lost = READING_PENALTY * estimates.drafter_costs.per_prompt_token * unread
    return forecast.seconds_saved_per_token * sequence.remaining > lost


def _rows_together(estimates: Estimates, forecast: Forecast, sequence: SequenceView) -> float:
    """The rows by which the windows of all requests grow together, for each row of this request's."""
    return max(forecast.total_acceptance / max(estimates.acceptance(sequence), 0.01), 1)


def _step_price(estimates: Estimates, forecast: Forecast, sequence: SequenceView) -> float:
    """The survival at which one more proposal just pays for the target's waiting while it is drafted."""
    costs, sharers = estimates.drafter_costs, min(_rows_together(estimates, forecast, sequence), forecast.batch_size)
    seconds = (costs.per_step / sharers + costs.per_window) * estimates.traits.steps_per_extra_token
    # A proposal costs its share of a step for sure, but a row only if the drafter turns out confident of it. So the
    # step alone is charged to the proposals that are accepted.
    return forecast.tokens_per_second * seconds / max(estimates.acceptance(sequence), 0.01)


def _break_even_thresholds(
    estimates: Estimates, forecast: Forecast, sequence: SequenceView, step_price: float, max_length: int
) -> tuple[float, ...]:
    """For each length of a window, the survival at which one more proposal just pays for its row and `step_price`."""
    batch_size, rows_together = forecast.batch_size, _rows_together(estimates, forecast, sequence)
    thresholds = []
    shorter_pass = estimates.pass_seconds(batch_size)
    for length in range(1, max_length + 1):
        longer_pass = estimates.pass_seconds(batch_size + rows_together * length)
        row_seconds = (longer_pass - shorter_pass) / rows_together
        threshold = forecast.tokens_per_second * row_seconds + step_price
        if threshold > 1:  # Not even a certain token would pay.
            break
        thresholds.append(threshold)
        shorter_pass = longer_pass
    return tuple(thresholds)


def waiting_pays(
    estimates: Estimates, forecast: Forecast, offers: Mapping[SequenceT, Window], late: Collection[SequenceT]
) -> bool:
    """Whether the proposals that the `late` requests still lack are worth more tokens than the wait for them."""
    rate, pass_seconds = forecast.tokens_per_second, estimates.pass_seconds
    rows = sum(1 + len(offer.proposals) for offer in offers.values())
    gain, most_missing = 0.0, 0
    for sequence in late:
        offer, acceptance = offers[sequence], estimates.acceptance(sequence)
        survival, length = offer.survival()[-1], len(offer.proposals)
        while sequence.draft_params.wants_more(length, survival):
            survival *= acceptance
            length += 1
            rows += 1
            gain += max(survival - rate * (pass_seconds(rows) - pass_seconds(rows - 1)), 0)
        most_missing = max(most_missing, length - len(offer.proposals))
    return gain > rate * estimates.drafting_seconds(most_missing, len(late))


class _Candidate(NamedTuple):
    """A guess that gets a row only if it pays for it."""

    gain: float  # The tokens that its row is expected to add.
    window: Window  # The one that it would join.
    guess: Guess
    beside: int | None  # For a runner-up, the index of its proposal.


def fill_pass(
    estimates: Estimates,
    forecast: Forecast,
    offers: Mapping[SequenceT, Window],
    prefill_rows: int,
    may_trim: Callable[[SequenceT], bool],
) -> dict[SequenceT, Window]:
    """The part of each offer to verify: what is required, and then the likeliest guesses of all that pay for a row."""
    row_budget = estimates.pass_seconds.rows_within(MAX_PASS_SECONDS, MIN_ROW_BUDGET, MAX_ROW_BUDGET)
    max_fixed_window = max(row_budget // max(len(offers), 1) - 1, 1)
    rows = prefill_rows + len(offers)
    tokens = float(rows)  # Expected of the pass. A row of a prompt counts as one.
    windows = {}
    candidates: list[_Candidate] = []
    for sequence, offer in offers.items():
        # Where every token needs a proposal, the first is judged by the row that the request has anyway, and no row
        # follows the last. So there a window has one proposal more than it has extra rows.
        rowless = 1 if sequence.needs_proposals else 0
        survival, is_trimmable = offer.survival(), may_trim(sequence)
        required = min(rowless if is_trimmable else max_fixed_window, len(offer.proposals))
        window = windows[sequence] = Window(offer.proposals[:required])
        extra_rows = max(required - rowless, 0)
        rows += extra_rows
        tokens += sum(survival[1 : extra_rows + 1])
        if not is_trimmable:
            continue
        for index in range(required, len(offer.proposals)):
            candidates.append(_Candidate(survival[index + 1 - rowless], window, offer.proposals[index], None))
        if not sequence.needs_proposals:
            for index, guess in offer.runners_up:
                candidates.append(_Candidate(survival[index] * guess.confidence, window, guess, index))

    for _, window, guess, beside in _worth_a_row(estimates, forecast, candidates, rows, tokens):
        if beside is None:
            window.proposals.append(guess)
        else:
            window.runners_up.append((beside, guess))
    return windows


def _worth_a_row(
    estimates: Estimates, forecast: Forecast, candidates: list[_Candidate], rows: int, tokens: float
) -> list[_Candidate]:
    """The likeliest candidates, as many as add the most to a pass of `rows` that is expected to give `tokens`."""
    if not candidates:
        return []
    # The sort is stable, so no guess comes before the proposals that lead to it.
    ranked = sorted(candidates, key=attrgetter("gain"), reverse=True)
    # A short pass now does not make the wait for the next window any shorter, so time is never priced below the usual.
    rate = max(forecast.tokens_per_second, tokens / (estimates.pass_seconds(rows) + forecast.wait_seconds))
    totals = accumulate((candidate.gain for candidate in ranked), initial=tokens)
    profits = [total - rate * estimates.pass_seconds(rows + count) for count, total in enumerate(totals)]
    return ranked[: profits.index(max(profits))]
