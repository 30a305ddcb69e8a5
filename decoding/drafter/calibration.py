"""From what the draft sources believe to how often such beliefs have come true."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import frexp

from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.drafter.tree import DraftTree, Node, Path
from foredraft.decoding.protocol import Guess


class Calibration:
    def __init__(self) -> None:
        self._records: defaultdict[Hashable, DecayingMean] = defaultdict(DecayingMean)

    def learn(self, tree: DraftTree, token: int) -> None:
        """`token` is about to be committed."""
        for node in [*_hints(tree, ()), *(child for child in tree.root.children or () if not child.hinted)]:
            self._records[node.kind].observe(node.token == token)
            tree.records[node.kind].observe(node.token == token)

    def best_hint(self, tree: DraftTree, path: Path) -> Node | None:
        nodes = [self._corrected(tree, node) for node in _hints(tree, path)]
        return max(nodes, key=lambda node: node.confidence, default=None)

    def merge(self, tree: DraftTree, path: Path, guesses: Sequence[Guess]) -> list[Node]:
        """The model's guesses and the best hint, as the children of the end of `path`."""
        beliefs = {guess.token: guess.confidence for guess in guesses}
        if hint := self.best_hint(tree, path):
            beliefs.setdefault(hint.token, 0.0)
        needs_proposals, nodes = tree.request.speculation.needs_proposals, []
        for rank, (token, belief) in enumerate(beliefs.items()):
            support = hint.confidence if hint and hint.token == token else 0.0
            # Likely guesses are told apart by tenths, and unlikely ones by their order of magnitude.
            grade = int(belief * 10) or frexp(belief + 1e-3)[1]
            kind = (needs_proposals, rank == 0, grade, int(support * 3))
            nodes.append(self._corrected(tree, Node(token, max(belief, (belief + support) / 2), kind)))
        total = max(sum(node.confidence for node in nodes), 1)
        for node in nodes:
            node.confidence /= total
        if needs_proposals and nodes:  # The proposal must stay the token that was drawn.
            nodes[0].distribution = guesses[0].distribution
            return nodes
        return sorted(nodes, key=lambda node: -node.confidence)

    def _corrected(self, tree: DraftTree, node: Node) -> Node:
        """The belief is corrected by the record of all requests, and that by the request's own."""
        weight = 8 / max(node.confidence, 0.01) ** 0.5  # Rare events take more evidence.
        overall = self._records[node.kind].estimate(node.confidence, weight)
        node.confidence = tree.records[node.kind].estimate(overall, 2 * weight)
        return node


def _hints(tree: DraftTree, path: Path) -> list[Node]:
    tokens, sampled = [node.token for node in path], tree.request.sampling.temperature > 0.3
    hints = [hint for source in tree.sources if (hint := source.hint(tree.tokens, tokens))]
    return [Node(hint.token, hint.belief, (hint.kind, sampled), hinted=True) for hint in hints]
