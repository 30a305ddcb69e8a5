"""The drafts that one request puts before the target in one pass."""

from dataclasses import dataclass, field

from foredraft.decoding.protocol import Guess, TokenTree

_MAX_CONFIDENCE = 1 + 1e-9  # With room for rounding.


@dataclass
class Window:
    """Proposals for consecutive positions. Where a pass has rows to spare, runners-up stand beside some of them."""

    proposals: list[Guess] = field(default_factory=list)
    runners_up: list[tuple[int, Guess]] = field(default_factory=list)  # Each with the index of its proposal.

    def survival(self) -> list[float]:
        """The chances that the first 0, 1, 2, ... proposals are all accepted."""
        chances = [1.0]
        for guess in self.proposals:
            chances.append(chances[-1] * guess.confidence)
        return chances

    def is_valid(self, vocab_size: int, needs_distribution: bool) -> bool:
        """Whether the target can safely verify it. The drafter is another process, and kernels check no bounds."""
        placed = [*enumerate(self.proposals), *self.runners_up]
        for _, guess in placed:
            if not (0 <= guess.token < vocab_size and 0 <= guess.confidence <= _MAX_CONFIDENCE):
                return False
        if self.runners_up and len({(index, guess.token) for index, guess in placed}) < len(placed):
            return False  # Two rows of a pass would have one name.
        return not needs_distribution or all(
            guess.distribution and guess.distribution.could_give(guess.token, vocab_size) for guess in self.proposals
        )

    def as_tree(self, depth: int) -> TokenTree:
        """The tokens of the first `depth` proposals and of their runners-up."""
        tree: TokenTree = {}
        for index in reversed(range(depth)):
            tree = {self.proposals[index].token: tree}
            tree.update((guess.token, {}) for beside, guess in self.runners_up if beside == index)
        return tree
