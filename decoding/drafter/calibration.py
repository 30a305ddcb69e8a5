"""From a *belief*, the chance that a draft source gives its own guess, to a *confidence* that the target can rely on.

Guesses are sorted into kinds, by their source and the size of the belief. A guess's confidence is its belief, moved
towards the hit rate of its kind: how often such guesses were really committed.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import frexp, sqrt
from operator import attrgetter

from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.drafter.tree import DraftTree, Node, Path
from foredraft.decoding.protocol import Guess

BELIEF_WEIGHT = 8  # How many observations a belief of 1 counts as.
HOT_TEMPERATURE = 0.3  # Hints come true less often above it, so they have hit rates of their own there.

_CONFIDENCE = attrgetter("confidence")


class Calibration:
    """The hit rates over all requests. Each tree keeps those of its own request."""

    def __init__(self) -> None:
        self._hit_rates: defaultdict[Hashable, DecayingMean] = defaultdict(DecayingMean)

    def learn(self, tree: DraftTree, token: int) -> None:
        """Score every guess at the tree's next position against `token`, which is about to be committed there."""
        root = tree.root
        # A prediction or a memory keeps its place by the lookups at the root, so it is asked again.
        hints = _hints(tree, ()) if root.hints is None or len(tree.sources) > 1 else root.hints
        for node in hints + [child for child in root.children or () if not child.hinted]:
            self._hit_rates[node.kind].observe(node.token == token)
            tree.hit_rates[node.kind].observe(node.token == token)

    def best_hint(self, tree: DraftTree, path: Path) -> Node | None:
        """The most confident hint at what follows `path`, if any source has one."""
        end = tree.end_of(path)
        if end.hints is None:
            hints = _hints(tree, path)
            for hint in hints:
                hint.confidence = self._confidence(tree, hint.kind, belief=hint.confidence)
            end.hints = sorted(hints, key=_CONFIDENCE, reverse=True)
        return end.hints[0] if end.hints else None

    def merge(self, tree: DraftTree, path: Path, guesses: Sequence[Guess], with_hint: bool = True) -> list[Node]:
        """The children for the end of `path`: the model's guesses and the best hint, calibrated, the proposal first."""
        hint = self.best_hint(tree, path) if with_hint else None
        beliefs = {token: belief for token, belief, _, _ in guesses}
        if hint:
            beliefs.setdefault(hint.token, 0.0)
        needs_proposals, total = tree.request.speculation.needs_proposals, 0.0
        nodes: list[Node] = []
        for token, belief in beliefs.items():
            support = hint.confidence if hint and hint.token == token else 0.0
            kind = (needs_proposals, not nodes, _bucket(belief), int(support * 3))
            if support > belief:  # A hint never counts against a guess.
                belief = (belief + support) / 2
            confidence = self._confidence(tree, kind, belief)
            nodes.append(Node(token, confidence, kind, agrees_with_hint=support > 0))
            total += confidence
        if total > 1:  # At most one sibling comes true.
            for node in nodes:
                node.confidence /= total
        if needs_proposals and nodes:  # The proposal must stay the token that was drawn.
            nodes[0].distribution = guesses[0].distribution
            return nodes
        return sorted(nodes, key=_CONFIDENCE, reverse=True)

    def _confidence(self, tree: DraftTree, kind: Hashable, belief: float) -> float:
        """The belief, corrected by its kind's hit rate over all requests, and then by that of this request."""
        weight = BELIEF_WEIGHT / sqrt(belief if belief > 0.01 else 0.01)  # Rare events take more evidence.
        # `DecayingMean.estimate` twice, written out: this runs a hundred times between two steps.
        overall, own = self._hit_rates[kind], tree.hit_rates[kind]
        corrected = (overall.total + belief * weight) / (overall.weight + weight)
        return (own.total + corrected * 2 * weight) / (own.weight + 2 * weight)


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
    return [Node(hint.token, hint.belief, (hint.kind, hot), hinted=True, agrees_with_hint=True) for hint in hints]
