"""What the controller has measured: the time of passes and of drafting, and how often proposals are accepted."""

from collections.abc import Collection

from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.control.view import SequenceView
from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.protocol import DrafterCosts, Traits
from foredraft.decoding.window import Window

MESSAGING_SECONDS = 0.0005  # What the hosts spend on a message and its answer. The wait ratio makes up for an error.

# Priors, and how many observations each counts as. Acceptance starts high, so that drafting gets its trial.
ACCEPTANCE_PRIOR, ACCEPTANCE_PRIOR_WEIGHT = 0.9, 1
PREDICTION_PRIOR = 0.95  # For a request that says what it expects to write. Others start from the mean of all.
MEMORY_PRIOR = 0.8  # The least for one with earlier replies, which the mean knows nothing of.
REQUEST_PRIOR_WEIGHT = 8
SHARED_DEVICE_WAIT_PRIOR, OWN_DEVICE_WAIT_PRIOR, WAIT_PRIOR_WEIGHT = 1.0, 0.3, 2
MAX_WAIT_RATIO = 10  # One stall counts as no more than this.
# The drafter measures what a request costs it only while it drafts. So after this many passes that cost is in doubt,
# until this many of its messages have corrected it.
PASSES_UNTIL_DOUBT, CORRECTIONS_AGAINST_DOUBT = 1000, 32


class Estimates:
    """Takes observations in and gives expectations out. It decides nothing."""

    def __init__(self, pass_seconds: CostTable, shares_device: bool) -> None:
        self.pass_seconds = pass_seconds  # Of the target, by rows.
        self.shares_device = shares_device  # Then every draft step is time taken from the target.
        self.traits = Traits()  # These two are from the drafter's newest message.
        self.drafter_costs = DrafterCosts()
        self.link_seconds = 0.0  # The network's time to the drafter and back.
        self.passes = 0  # The clock by which observations age.
        self.prefill_slowdown = 1.0  # How many times longer than `pass_seconds` the last pass with a prompt took.
        self._acceptance = DecayingMean()
        self._wait_ratio = DecayingMean()
        self._doubt_begins = PASSES_UNTIL_DOUBT
        self._corrections = 0  # Since it began.

    @property
    def can_run_ahead_freely(self) -> bool:
        """Whether the drafter can run ahead, and takes none of the target's time by it."""
        return self.traits.can_run_ahead and not self.shares_device

    @property
    def doubts_request_cost(self) -> bool:
        """Whether `drafter_costs.per_request` is due to be measured again."""
        return self.passes >= self._doubt_begins

    @property
    def round_trip(self) -> float:
        """The seconds from sending the drafter a message to having its answer, if it had nothing to compute."""
        return MESSAGING_SECONDS + self.link_seconds

    def acceptance(self, sequence: SequenceView) -> float:
        """The chance that a proposal for this request is accepted, given that those before it were."""
        if sequence.request.prediction:
            prior = PREDICTION_PRIOR
        else:
            prior = self._acceptance.estimate(ACCEPTANCE_PRIOR, ACCEPTANCE_PRIOR_WEIGHT, self.passes)
            prior = max(prior, MEMORY_PRIOR) if sequence.request.memory else prior
        return sequence.acceptance.estimate(prior, REQUEST_PRIOR_WEIGHT, self.passes)

    def drafting_seconds(self, length: int, windows: int) -> float:
        """The time from asking for this many windows of `length` proposals to having them."""
        costs = self.drafter_costs
        return self.round_trip + self.traits.steps_for(length) * (costs.per_step + costs.per_window * windows)

    def wait_ratio(self) -> float:
        """The seconds that the target idles for each second of drafting: 0 if all is hidden, 1 if none is."""
        prior = SHARED_DEVICE_WAIT_PRIOR if self.shares_device else OWN_DEVICE_WAIT_PRIOR
        return self._wait_ratio.estimate(prior, WAIT_PRIOR_WEIGHT, self.passes)

    def observe_drafter(self, traits: Traits, costs: DrafterCosts, link_seconds: float) -> None:
        """Note what came with the drafter's newest message."""
        if self.doubts_request_cost and costs.per_request != self.drafter_costs.per_request:
            self._corrections += 1
            if self._corrections == CORRECTIONS_AGAINST_DOUBT:
                self._doubt_begins, self._corrections = self.passes + PASSES_UNTIL_DOUBT, 0
        self.traits, self.drafter_costs, self.link_seconds = traits, costs, link_seconds

    def observe_pass(self, rows: int, seconds: float, prefill: bool) -> None:
        """Note the time of a pass.

        One with a prompt in it is kept out of the table: its rows need no logits, but cost more the deeper they lie.
        """
        self.passes += 1
        if prefill:
            self.prefill_slowdown = max(seconds / self.pass_seconds(rows), 1)
        else:
            self.pass_seconds.observe(rows, seconds)

    def observe_wait(self, seconds: float, windows: Collection[Window]) -> None:
        """Note that the target idled this long before it had these windows."""
        drafting = self.drafting_seconds(max(len(window.proposals) for window in windows), len(windows))
        self._wait_ratio.observe(min(seconds / drafting, MAX_WAIT_RATIO), self.passes)

    def observe_proposal(self, sequence: SequenceView, accepted: bool) -> None:
        self._acceptance.observe(accepted, self.passes)
        sequence.acceptance.observe(accepted, self.passes)
