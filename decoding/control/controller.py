"""The scheduler's adviser on how much to speculate. Its choices change the speed, and under `exact` never the text.

estimates.py   what passes and drafting cost, and how often proposals are accepted
windows.py     from those, whether to draft, how far, and what to verify
overlap.py     from the drafter's traits, what it does while the target runs a pass
"""

from collections.abc import Collection, Mapping

from foredraft.decoding.control import windows
from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.control.estimates import Estimates
from foredraft.decoding.control.overlap import choose_overlap
from foredraft.decoding.control.view import SequenceT, SequenceView
from foredraft.decoding.window import Window

PREFILL_SECONDS_BESIDE_STREAMS = 0.3  # The longest chunk of a prompt, while other requests wait for their next token.
MIN_PATIENCE_SECONDS = 0.02


class Controller:
    """Holds the estimates, and the forecast and overlap policy that were last derived from them."""

    def __init__(self, pass_seconds: CostTable, shares_device: bool) -> None:
        self.estimates = Estimates(pass_seconds, shares_device)
        self.forecast = windows.Forecast()
        self.overlap = choose_overlap(self.estimates, self.forecast, ())

    def review(self, sequences: Collection[SequenceView]) -> None:
        """Renew the forecast and the overlap policy, for these running requests."""
        self.forecast = windows.forecast_batch(self.estimates, sequences, self.forecast.drafting)
        self.overlap = choose_overlap(self.estimates, self.forecast, sequences)

    def patience(self, sequence: SequenceView) -> float:
        """The seconds after which a window that has not come is no longer worth holding a pass for."""
        longest = len(sequence.draft_params.thresholds) + 1
        return MIN_PATIENCE_SECONDS + 2 * self.estimates.drafting_seconds(longest, len(self.forecast.drafted))

    def fill_pass(self, offers: Mapping[SequenceT, Window], prefill_rows: int) -> dict[SequenceT, Window]:
        """The part of each request's offer to verify, in a pass that also has `prefill_rows` of prompts."""
        return windows.fill_pass(self.estimates, self.forecast, offers, prefill_rows, self.overlap.may_trim)

    def prefill_budget(self, beside_streams: bool) -> int:
        """How many rows of prompts the next pass may have."""
        seconds = PREFILL_SECONDS_BESIDE_STREAMS if beside_streams else windows.MAX_PASS_SECONDS
        seconds /= self.estimates.prefill_slowdown
        return self.estimates.pass_seconds.rows_within(seconds, windows.MIN_ROW_BUDGET, windows.MAX_ROW_BUDGET)
