"""Drafting with a model that has another tokenizer than the target.

The tree holds the target's tokens, so the protocol, the hints and the noise are what they always are. Only the model's
own text differs: its own prompt, and then for each of the target's tokens the *pieces* that spell it. A node is
expanded with a row for each of its pieces.

The model cannot guess a token that its vocabulary lacks. It guesses the first piece, and one step later the next. Where
the two spell one of the target's tokens, that takes their chance over, as a sibling of the first.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.decoding.drafter.lookup import Source
from foredraft.decoding.drafter.planner import Expansion, Planner
from foredraft.decoding.drafter.tree import DraftTree, Node, Path
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DrafterCosts, Guess
from foredraft.decoding.request import Request

MAX_JOINED = 3  # Guesses in a row that may turn out to be one token.
MAX_PATH_ROWS = 64  # Well within what a recurrent model can replay.


class Spelling(Protocol):
    """How the two vocabularies relate."""

    @property
    def for_drafter(self) -> Callable[[int], Sequence[int]]:
        """The pieces of one of the target's tokens: at least one."""

    def joined(self, tokens: Sequence[int]) -> int | None:
        """The target's one token for what these of its tokens spell, if the model lacks it."""


class TranslatedTree(DraftTree):
    """A tree of the target's tokens, each of which the model reads as one piece or several."""

    def __init__(
        self, request: Request, sampler: Any, pool: PagePool, sources: list[Source], spelling: Spelling
    ) -> None:
        self._pieces = spelling.for_drafter
        prompt = request.drafter_prompt or [piece for token in request.prompt for piece in self._pieces(token)]
        super().__init__(request, sampler, pool, sources, model_prompt=prompt)

    def commit(self, token: int) -> None:
        self.model_text += self._pieces(token)
        if node := self.root.child(token):
            for segment in node.earlier_segments:
                self.table.adopt_branch(segment)
            node.earlier_segments = ()
        super().commit(token)

    def length_after(self, path: Path) -> int:
        return len(self.model_text) + sum(len(self._pieces(node.token)) for node in path)

    def allocate(self, path: Path) -> Sequence[Segment]:
        node, parent = path[-1], self.end_of(path[:-1])
        pieces = self._pieces(node.token)
        rows = [row for ancestor in path[:-1] for row in (*ancestor.earlier_segments, ancestor.segment) if row]
        if len(pieces) > min(self.table.room_for_branches, MAX_PATH_ROWS - len(rows)):
            return ()
        slot_is_free = not parent.has_a_child_with_a_page()
        for index, piece in enumerate(pieces, start=1):
            position, before = len(self.model_text) + len(rows), rows[-1].pages if rows else self.table.pages
            page_index, slot = divmod(position, PAGE_SIZE)
            shares_page = slot and slot_is_free
            page = self._pool.hold(before[page_index]) if shares_page else self._pool.take()
            fork = before[page_index] if slot and not shares_page else None
            draft = Segment([piece], position, [*before[:page_index], page], int(index == len(pieces)), fork)
            rows.append(self.table.branch(draft, rows))
            slot_is_free = True
        *node.earlier_segments, node.segment = rows[-len(pieces) :]
        node.page = node.segment.pages[-1]
        return rows[-len(pieces) :]

    def move_chance(self, path: Path, token: int, share: float) -> None:
        """Take `share` of the confidence of the node at the end of `path`, and give it to its sibling `token`."""
        parent, moved = self.end_of(path[:-1]), path[-1].confidence * share
        children = list(parent.children or ())
        if (sibling := parent.child(token)) is None:
            children.append(sibling := Node(token, 0.0, kind="joined"))
        path[-1].confidence -= moved
        sibling.confidence = min(sibling.confidence + moved, 1.0)
        self._tips = None
        self.expand(path[:-1], sorted(children, key=attrgetter("confidence"), reverse=True))

    def _release_pages(self, node: Node) -> None:
        for segment in node.earlier_segments:
            self.table.drop_branch(segment)
        super()._release_pages(node)


class TranslatingPlanner(Planner):
    """Plans for a model with another tokenizer. The results that it records are guesses at the target's tokens."""

    def __init__(
        self,
        pool: PagePool,
        costs: DrafterCosts,
        spelling: Spelling,
        context_length: int,
        make_sampler: Callable[[Request], Any],
        incarnation: int = 0,
    ) -> None:
        super().__init__(pool, costs, context_length, make_sampler, incarnation)
        self._spelling = spelling

    def _new_tree(self, request: Request, sampler: Any) -> DraftTree:
        return TranslatedTree(request, sampler, self.pool, self.make_sources(request), self._spelling)

    def _record(self, expansion: Expansion, result: list[Guess]) -> None:
        # A join replaces a proposal that may have been sent, so it must not reach a text that depends on its proposals.
        may_join = not expansion.tree.request.speculation.needs_proposals
        super()._record(expansion, self._without_joins(expansion, result) if may_join else result)

    def _without_joins(self, expansion: Expansion, guesses: list[Guess]) -> list[Guess]:
        """The guesses that begin a token. Each of the others goes to the token that it completes."""
        tree, path = expansion.tree, expansion.path
        assert isinstance(tree, TranslatedTree)
        kept, left = [], 1.0
        for guess in guesses:
            if self._join(tree, path, guess.token, min(guess.confidence / left, 1.0)):
                left = max(left - guess.confidence, 1e-6)
            else:
                kept.append(guess)
        return [guess._replace(confidence=min(guess.confidence / left, 1.0)) for guess in kept]

    def _join(self, tree: TranslatedTree, path: Path, token: int, share: float) -> bool:
        """Whether `token` completes one that begins on the path, which then gets its `share` of the chance."""
        tokens = [token]
        for depth in range(len(path), max(len(path) - MAX_JOINED + 1, 0), -1):
            tokens.insert(0, path[depth - 1].token)
            if (whole := self._spelling.joined(tokens)) is not None:
                tree.move_chance(path[:depth], whole, share)
                return True
            share *= path[depth - 1].confidence
        return False
