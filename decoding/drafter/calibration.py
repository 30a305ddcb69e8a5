"""From a *belief*, the chance that a draft source gives its own guess, to a *confidence* that the target can rely on.

Guesses are sorted into kinds, by their source and the size of the belief. A guess's confidence is its belief, moved
towards the hit rate of its kind: how often such guesses were really committed.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import frexp

from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.drafter.tree import DraftTree, Node, Path
from foredraft.decoding.protocol import Guess

BELIEF_WEIGHT = 8  # How many observations a belief of 1 counts as.
HOT_TEMPERATURE = 0.3  # Hints come true less often above it, so they have hit rates of their own there.


class Calibration:
    """The hit rates over all requests. Each tree keeps those of its own request."""

    def __init__(self) -> None:
        self._hit_rates: defaultdict[Hashable, DecayingMean] = defaultdict(DecayingMean)

    def learn(self, tree: DraftTree, token: int) -> None:
        """Score every guess at the tree's next position against `token`, which is about to be committed there."""
        from_the_model = [child for child in tree.root.children or () if not child.hinted]
        for node in _hints(tree, ()) + from_the_model:
            self._hit_rates[node.kind].observe(node.token == token)
            tree.hit_rates[node.kind].observe(node.token == token)

    def best_hint(self, tree: DraftTree, path: Path) -> Node | None:
        """The most confident hint at what follows `path`, if any source has one."""
        nodes = _hints(tree, path)
        for node in nodes:
            node.confidence = self._confidence(tree, node.kind, belief=node.confidence)
        return max(nodes, key=lambda node: node.confidence, default=None)

    def merge(self, tree: DraftTree, path: Path, guesses: Sequence[Guess]) -> list[Node]:
        """The children for the end of `path`: the model's guesses and the best hint, calibrated, the proposal first."""
        beliefs = {guess.token: guess.confidence for guess in guesses}
        if hint := self.best_hint(tree, path):
            beliefs.setdefault(hint.token, 0.0)
        needs_proposals, nodes = tree.request.speculation.needs_proposals, []
        for rank, (token, belief) in enumerate(beliefs.items()):
            support = hint.confidence if hint and hint.token == token else 0.0
            kind = (needs_proposals, rank == 0, _bucket(belief), int(support * 3))
            supported_belief = max(belief, (belief + support) / 2)  # A hint never counts against a guess.
            nodes.append(Node(token, self._confidence(tree, kind, supported_belief), kind))
        total = max(sum(node.confidence for node in nodes), 1)  # At most one sibling comes true.
        for node in nodes:
            node.confidence /= total
        if needs_proposals and nodes:  # The proposal must stay the token that was drawn.
            nodes[0].distribution = guesses[0].distribution
            return nodes
        return sorted(nodes, key=lambda node: -node.confidence)

    def _confidence(self, tree: DraftTree, kind: Hashable, belief: float) -> float:
        """The belief, corrected by its kind's hit rate over all requests, and then by that of this request."""
        weight = BELIEF_WEIGHT / max(belief, 0.01) ** 0.5  # Rare events take more evidence.
        overall = self._hit_rates[kind].estimate(belief, weight)
        return tree.hit_rates[kind].estimate(overall, 2 * weight)


def _bucket(belief: float) -> int:
    """A belief's tenth, from 1 to 10. Below a tenth it is its binary exponent, from -9 to -3."""
    if tenth := int(belief * 10):
        return tenth
    _, exponent = frexp(belief + 1e-3)
    return exponent


def _hints(tree: DraftTree, path: Path) -> list[Node]:
    """Each source's hint at what follows `path`, with its belief in place of a confidence."""
    tokens = [node.token for node in path]
    hot = tree.request.sampling.temperature > HOT_TEMPERATURE
    hints = [hint for source in tree.sources if (hint := source.hint(tree.tokens, tokens))]
    return [Node(hint.token, hint.belief, (hint.kind, hot), hinted=True) for hint in hints]
