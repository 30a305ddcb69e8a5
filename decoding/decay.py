"""A mean that forgets, for quantities that change while the server runs."""

from dataclasses import dataclass

# What is left of an observation's weight after each newer one, and after each pass of the target. They halve it
# after 34 observations and after 138 passes.
DECAY_PER_OBSERVATION = 0.98
DECAY_PER_PASS = 0.995


@dataclass(slots=True)
class DecayingMean:
    """A weighted mean of recent observations and a prior. Without new observations it drifts back to the prior.

    That drift is what restarts drafting. A drafter that was dropped is no longer observed, so its estimated
    acceptance rises towards an optimistic prior, until it is tried, and so measured, again.

    `now` counts passes. A caller that leaves it out gets no drift.
    """

    total: float = 0.0
    weight: float = 0.0
    observed_at: int = 0

    def observe(self, value: float, now: int = 0) -> None:
        decay = DECAY_PER_OBSERVATION * DECAY_PER_PASS ** (now - self.observed_at)
        self.total = self.total * decay + value
        self.weight = self.weight * decay + 1
        self.observed_at = now

    def estimate(self, prior: float, prior_weight: float, now: int = 0) -> float:
        """The mean, in which `prior` counts as much as `prior_weight` new observations."""
        decay = DECAY_PER_PASS ** (now - self.observed_at)
        return (self.total * decay + prior * prior_weight) / (self.weight * decay + prior_weight)
