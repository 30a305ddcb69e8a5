"""The drafts that one request puts before the target in one pass."""

from dataclasses import dataclass, field

from foredraft.decoding.protocol import Guess, TokenTree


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

    def as_tree(self, depth: int) -> TokenTree:
        """The tokens of the first `depth` proposals and of their runners-up."""
        tree: TokenTree = {}
        for index in reversed(range(depth)):
            tree = {self.proposals[index].token: tree}
            tree.update((guess.token, {}) for beside, guess in self.runners_up if beside == index)
        return tree
