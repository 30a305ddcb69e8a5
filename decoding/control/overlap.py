"""How the drafter's work overlaps with the target's passes. The policy follows from the drafter's traits.

              target                      drafter
RunAhead      verifies all requests       meanwhile drafts their next windows, for each likely verdict
Stagger       verifies half of them       meanwhile drafts for the other half
TakeTurns     verifies all, then waits    drafts for all, then waits
"""

from collections.abc import Collection, Mapping
from math import ceil

from foredraft.decoding.control.estimates import MESSAGING_SECONDS, Estimates
from foredraft.decoding.control.view import SequenceT, SequenceView
from foredraft.decoding.control.windows import Forecast, choose_window, waiting_pays
from foredraft.decoding.protocol import DraftParams
from foredraft.decoding.request import Mode
from foredraft.decoding.window import Window

OVERLAPPING_MODES = (Mode.AUTO, Mode.PIPELINED)
MIN_BRANCHES, MAX_BRANCHES = 2, 16  # That may grow in one step, for one request.
# The least chance of a branch that is worth growing, by what its rows take from the target.
MIN_CHANCE_IF_FREE, MIN_CHANCE_ON_SHARED_BUS, MIN_CHANCE_ON_SHARED_DEVICE = 0.003, 0.02, 0.08


class OverlapPolicy:
    """What the three policies have in common. One is made for each forecast, by `choose_overlap`."""

    def __init__(self, estimates: Estimates, forecast: Forecast) -> None:
        self._estimates = estimates
        self._forecast = forecast

    def runs_ahead(self, mode: Mode) -> bool:
        """Whether a request in this mode is drafted for while its own window is being verified."""
        return False

    def resting(self, sequences: Collection[SequenceT], late: Collection[SequenceT]) -> Collection[SequenceT]:
        """The requests that skip this pass to be drafted for. The windows of the `late` ones are not complete."""
        return ()

    def worth_waiting(self, offers: Mapping[SequenceT, Window], late: Collection[SequenceT]) -> bool:
        """Whether to hold the pass back for the windows of `late`, rather than run what is there now."""
        return waiting_pays(self._estimates, self._forecast, offers, late)

    def draft_params(self, sequence: SequenceView) -> DraftParams:
        """What to ask of the drafter: a window, and branches if it is to run ahead."""
        runs_ahead = self.runs_ahead(sequence.mode)
        params = choose_window(self._estimates, self._forecast, sequence, runs_ahead)
        if not runs_ahead:
            return params
        return params._replace(max_branches=self._max_branches(), min_branch_chance=self._min_branch_chance())

    def awaits_redraft(self, sequence: SequenceView) -> bool:
        """Whether the request's draft is from before the last verdict, and the drafter is going to replace it."""
        draft = sequence.draft
        return self._estimates.traits.reads_features and draft is not None and draft.anchor < len(sequence.tokens)

    def may_trim(self, sequence: SequenceView) -> bool:
        """Whether a pass may leave some of the request's proposals out."""
        # A proposal that is left out is then replaced by another. Where the text depends on its proposals, choosing
        # between the two would bias it.
        would_bias = sequence.needs_proposals and self._estimates.traits.reads_features
        return sequence.mode == Mode.AUTO and not would_bias

    def _max_branches(self) -> int:
        """One request's share of the rows that would make a draft step twice as slow."""
        if self._estimates.traits.fills_window_at_once:  # Its one step may take as long as the pass.
            return min(max(_windows_within_a_pass(self._estimates, self._forecast), 1), MAX_BRANCHES)
        costs = self._estimates.drafter_costs
        share = int(costs.per_step / max(costs.per_window, 1e-9) / max(len(self._forecast.drafted), 1))
        return min(max(share, MIN_BRANCHES), MAX_BRANCHES)

    def _min_branch_chance(self) -> float:
        if self._estimates.shares_device:
            return MIN_CHANCE_ON_SHARED_DEVICE
        if self._estimates.traits.fills_window_at_once:  # `_max_branches` bounds its step.
            return MIN_CHANCE_IF_FREE
        # A drafter whose rows are not free is on a CPU, and shares the memory bus even if it has its own cores.
        costs = self._estimates.drafter_costs
        on_a_cpu = costs.per_window / max(costs.per_step + costs.per_window, 1e-9) > 0.1
        return MIN_CHANCE_ON_SHARED_BUS if on_a_cpu else MIN_CHANCE_IF_FREE


class RunAhead(OverlapPolicy):
    """For a drafter that can run ahead and has a device of its own."""

    def runs_ahead(self, mode: Mode) -> bool:
        return mode in OVERLAPPING_MODES


class Stagger(OverlapPolicy):
    """For a drafter that cannot run ahead: its work on some requests overlaps with the target's on the others."""

    def resting(self, sequences: Collection[SequenceT], late: Collection[SequenceT]) -> Collection[SequenceT]:
        staggered = [s for s in sequences if s.draft_params.thresholds and s.mode != Mode.SERIAL]
        longest_waiting = sorted((s for s in staggered if s not in late), key=lambda s: s.waiting_since)
        return set(staggered) - set(longest_waiting[: ceil(len(staggered) / 2)])

    def worth_waiting(self, offers: Mapping[SequenceT, Window], late: Collection[SequenceT]) -> bool:
        return False  # The late requests are the other half.

    def draft_params(self, sequence: SequenceView) -> DraftParams:
        """The usual window, cut to what can be drafted during the other half's pass. A longer one misses a turn."""
        params, estimates, forecast = super().draft_params(sequence), self._estimates, self._forecast
        if sequence.mode != Mode.AUTO or sequence.request.prediction or not estimates.traits.steps_per_extra_token:
            return params
        num_drafted, length = len(forecast.drafted), len(params.thresholds)
        seconds = estimates.pass_seconds((forecast.batch_size + forecast.window * num_drafted) / 2)
        while length > 1 and estimates.drafting_seconds(length, ceil(num_drafted / 2)) > seconds:
            length -= 1
        return params._replace(thresholds=params.thresholds[:length])


class TakeTurns(OverlapPolicy):
    """Where overlap gains nothing: the models share a device, or a second pass costs more than it would hide."""

    def runs_ahead(self, mode: Mode) -> bool:
        return mode == Mode.PIPELINED and self._estimates.traits.can_run_ahead  # The request insists.

    def worth_waiting(self, offers: Mapping[SequenceT, Window], late: Collection[SequenceT]) -> bool:
        # On a shared device the drafting takes the target's time whether it waits or not.
        return self._estimates.shares_device or super().worth_waiting(offers, late)


def choose_overlap(estimates: Estimates, forecast: Forecast, sequences: Collection[SequenceView]) -> OverlapPolicy:
    """The policy for this batch, from the drafter's traits and where it runs."""
    step_outlasts_pass = (
        estimates.traits.fills_window_at_once and _windows_within_a_pass(estimates, forecast) < MIN_BRANCHES
    )
    if estimates.traits.can_run_ahead and not step_outlasts_pass:
        return TakeTurns(estimates, forecast) if estimates.shares_device else RunAhead(estimates, forecast)
    modes = [sequence.mode for sequence in sequences]
    asked_for = modes.count(Mode.PIPELINED) > 1
    allowed = any(mode in OVERLAPPING_MODES for mode in modes)
    if asked_for or (allowed and _staggering_pays(estimates, forecast)):
        return Stagger(estimates, forecast)
    return TakeTurns(estimates, forecast)


def _windows_within_a_pass(estimates: Estimates, forecast: Forecast) -> int:
    """How many windows one step can draft for each request, and still be back when the target's pass ends."""
    costs, num_drafted = estimates.drafter_costs, max(len(forecast.drafted), 1)
    pass_seconds = estimates.pass_seconds(forecast.batch_size + forecast.window * num_drafted)
    margin = MESSAGING_SECONDS  # A late step delays any pass.
    spare_seconds = pass_seconds - estimates.round_trip - margin - costs.per_step
    return int(spare_seconds / max(costs.per_window, 1e-9) / num_drafted)


def _staggering_pays(estimates: Estimates, forecast: Forecast) -> bool:
    """Whether two half passes that hide the drafting beat one whole pass, which reads the weights only once."""
    window, num_drafted = forecast.window, len(forecast.drafted)
    if estimates.shares_device or not forecast.drafting or num_drafted < 2:
        return False
    rows = forecast.batch_size + window * num_drafted
    half = max(estimates.pass_seconds(rows / 2), estimates.drafting_seconds(window, ceil(num_drafted / 2)))
    whole = estimates.pass_seconds(rows) + estimates.drafting_seconds(window, num_drafted)
    return 2 * half < whole
