"""From what the draft sources believe to how often such beliefs have come true."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from foredraft.decoding.evidence import Average
from foredraft.decoding.lookup import Hint
from foredraft.decoding.protocol import Guess
from foredraft.decoding.tree import DraftTree, Node, Path


class Calibration:
    def __init__(self) -> None:
        self._records: defaultdict[Hashable, Average] = defaultdict(Average)

    def learn(self, tree: DraftTree, token: int) -> None:
        """`token` is about to be committed."""
        for hint in _hints(tree, ()):
            self._hint_record(tree, hint).observe(hint.token == token)
        for child in tree.root.children or ():
            if child.record:
                child.record.observe(child.token == token)

    def best_hint(self, tree: DraftTree, path: Path) -> Node | None:
        nodes = [Node(h.token, self._hint_record(tree, h).estimate(h.belief, 8)) for h in _hints(tree, path)]
        return max(nodes, key=lambda node: node.confidence, default=None)

    def merge(self, tree: DraftTree, path: Path, guesses: Sequence[Guess]) -> list[Node]:
        """The model's guesses and the best hint, as the children of the end of `path`."""
        beliefs = {guess.token: guess.confidence for guess in guesses}
        if hint := self.best_hint(tree, path):
            beliefs.setdefault(hint.token, 0.0)
        needs_proposals, nodes = tree.request.speculation.needs_proposals, []
        for rank, (token, belief) in enumerate(beliefs.items()):
            support = hint.confidence if hint and hint.token == token else 0.0
            record = self._records[needs_proposals, rank == 0, int(belief * 10), int(support * 3)]
            nodes.append(Node(token, record.estimate(max(belief, (belief + support) / 2), 4), record))
        total = max(sum(node.confidence for node in nodes), 1)
        for node in nodes:
            node.confidence /= total
        if needs_proposals and nodes:  # The proposal must stay the token that was drawn.
            nodes[0].odds = guesses[0].odds
            return nodes
        return sorted(nodes, key=lambda node: -node.confidence)

    def _hint_record(self, tree: DraftTree, hint: Hint) -> Average:
        return self._records[hint.kind, tree.request.sampling.temperature > 0.3]


def _hints(tree: DraftTree, path: Path) -> list[Hint]:
    tokens = [node.token for node in path]
    return [hint for source in tree.sources if (hint := source.hint(tree.tokens, tokens))]
