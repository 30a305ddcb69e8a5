"""What one request puts before the target in one pass."""

from dataclasses import dataclass, field

from foredraft.decoding.protocol import Guess, Verifying


@dataclass
class Window:
    """A line of proposals. Where a pass has rows to spare, runners-up stand beside some of them."""

    proposals: list[Guess] = field(default_factory=list)
    runners_up: list[tuple[int, Guess]] = field(default_factory=list)  # Each with the index of its proposal.

    def reaches(self) -> list[float]:
        """The chance that the first 0, 1, 2, ... proposals are all accepted."""
        chances = [1.0]
        for guess in self.proposals:
            chances.append(chances[-1] * guess.confidence)
        return chances

    def as_tree(self, depth: int) -> Verifying:
        """Its first `depth` proposals, and the runners-up."""
        tree: Verifying = {}
        for index in reversed(range(depth)):
            tree = {self.proposals[index].token: tree} | {g.token: {} for at, g in self.runners_up if at == index}
        return tree
