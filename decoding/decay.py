"""Estimates that follow a changing world."""

from dataclasses import dataclass

MEMORY = 0.98  # What is left of the evidence after each new observation.
FADE = 0.995  # And after each pass, whether anything was observed or not.


@dataclass
class DecayingMean:
    """A mean of recent observations. Without fresh ones it drifts back to its prior.

    With a hopeful prior that drift is what brings drafting back: bad news fades until drafting looks worth a try, and
    the try brings fresh news.
    """

    total: float = 0.0
    weight: float = 0.0
    seen_at: int = 0  # In passes.

    def observe(self, value: float, now: int = 0) -> None:
        kept = MEMORY * FADE ** (now - self.seen_at)
        self.total, self.weight, self.seen_at = self.total * kept + value, self.weight * kept + 1, now

    def estimate(self, prior: float, prior_weight: float, now: int = 0) -> float:
        kept = FADE ** (now - self.seen_at)
        return (self.total * kept + prior * prior_weight) / (self.weight * kept + prior_weight)
