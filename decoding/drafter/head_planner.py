"""The decisions of a head, such as MTP or EAGLE-3, which guesses one token a step from the target's features.

Its row at position t reads the feature at t and the token at t + 1, and guesses the token at t + 2. For a text a b c
and the guesses x y:

    position    0       1       2       3
    feature     of a    of b    row 1's row 2's     The target has not read c yet, so the head's own output stands in.
    token       b       c       x       y

Once x is committed, the target has the true feature of c, and row 2 is computed again from that. So no guess outlives
a verdict, and the rows of guesses are scratch in the text's own pages.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.drafter.lookup import Source
from foredraft.decoding.drafter.planner import Expansion, Planner, Step
from foredraft.decoding.drafter.tree import DraftTree, Node, Path
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import Draft, Guess, Traits
from foredraft.decoding.request import Request


class HeadOutput(NamedTuple):
    """What the last row of an expansion gave."""

    guesses: list[Guess]
    feature: Any  # An array [1, width], for the row of the guess that follows.


class HeadTree(DraftTree):
    """A tree in which the model expands one line of guesses. The others are runners-up, or come from hints."""

    def __init__(self, request: Request, sampler: Any, pool: PagePool, sources: list[Source]) -> None:
        super().__init__(request, sampler, pool, sources)
        first, *self.model_text = request.prompt
        # Every feature depends on the first token, which no row reads, so it joins the salt of the prefix cache.
        self.table = pool.table(self.model_text, f"{first} {request.cache_salt}", request.prompt[1:])
        self.line_end: Node | None = None  # The node that the model has expanded last, since the last commit,
        self.own_feature: Any = None  # and the feature that this gave.

    def commit(self, token: int) -> None:
        self.model_text.append(token)
        self.line_end = self.own_feature = None
        super().commit(token)

    def model_can_expand(self, path: Path) -> bool:
        if not path:
            return bool(self.model_text)  # A text of one token has no feature yet.
        return self.end_of(path[:-1]) is self.line_end

    def allocate(self, path: Path) -> Sequence[Segment]:
        end = self.length_after(path)
        return (Segment([path[-1].token], end - 1, self.table.pages, outputs=1),) if self.table.reserve(end) else ()


class HeadPlanner(Planner):
    """Plans two kinds of expansion: one with no path reads the target's features, and one with a path the head's."""

    traits = Traits(can_run_ahead=False, reads_features=True)
    trees: dict[int, HeadTree]  # type: ignore[assignment]

    def plan(self) -> Step | None:
        step, starved = Step(), set[DraftTree]()
        frontiers = self._frontiers()
        for tree in self.trees.values():
            if tree.table.pending:
                had_room = self._plan_features(tree, step)
            else:
                had_room = not frontiers[tree] or self._plan_guess(tree, frontiers[tree][0].path, step)
            if not had_room:
                starved.add(tree)
        self._note_starved(starved)
        return step if step.expansions else None

    def _new_tree(self, request: Request, sampler: Any) -> HeadTree:
        return HeadTree(request, sampler, self.pool, self.make_sources(request))

    def _record(self, expansion: Expansion, result: HeadOutput | None) -> None:
        tree = expansion.tree
        assert isinstance(tree, HeadTree)
        super()._record(expansion, result.guesses if result else [])
        if result:
            tree.line_end, tree.own_feature = tree.end_of(expansion.path), result.feature

    def _plan_features(self, tree: HeadTree, step: Step) -> bool:
        """Add the rows of the text whose features have come. Returns whether there was room."""
        table, length = tree.table, len(tree.model_text)
        if table.reuse():
            self._has_news = True  # The target need not send the features that the prefix cache had.
        # Pages are taken for the whole text before its features come, so that none are asked for that would not fit.
        if length > self.context_length or not table.reserve(length):
            return False
        if (unread := tree.unread_features(length)) is not None:
            start, end = table.computed, table.computed + len(unread)
            guesses = end == length and tree.root.children is None  # A sure hint may have spared it that.
            segment = table.segment(tree.model_text[start:end], outputs=1 if guesses else 0)
            step.expansions.append(Expansion(tree, (), segment, unread))
        return True

    def _plan_guess(self, tree: HeadTree, path: Path, step: Step) -> bool:
        """Add the row of the last guess of `path`. Returns whether there was room."""
        segments = tree.allocate(path) if tree.length_after(path) <= self.context_length else ()
        step.expansions += [Expansion(tree, path, segment, tree.own_feature) for segment in segments]
        return bool(segments)

    def _draft(self, tree: DraftTree) -> Draft:
        text_fits = len(tree.table.pages) >= pages_for(len(tree.model_text))
        return replace(super()._draft(tree), features_read=tree.table.computed if text_fits else None)
