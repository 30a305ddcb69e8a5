"""The decisions of a block drafter, which reads the target's features and fills a whole window in one step.

A block hangs from the last committed token and needs the features of all before it, so it cannot run ahead of the
verdict. Its pages hold the features' keys and values; what a block writes after them is scratch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from foredraft.decoding.batch import Segment
from foredraft.decoding.drafter.planner import Expansion, Planner, Step
from foredraft.decoding.drafter.tree import DraftTree, Path
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import Draft, DrafterCosts, Guess, Traits
from foredraft.decoding.request import Request

Block = Callable[[Path], list[Guess]]  # What a finished step guesses after a path, which is shorter than the block.


class BlockShape(NamedTuple):
    """The input of one block."""

    rows: int  # The last committed token, and then masks.
    slots: int  # How many of those rows, counted from the end, guess a token.
    mask: int  # The id of the mask token.


class BlockPlanner(Planner):
    """Plans two kinds of expansion: one with no outputs reads features, and one with outputs is a block."""

    def __init__(
        self,
        pool: PagePool,
        costs: DrafterCosts,
        shape: BlockShape,
        context_length: int,
        make_sampler: Callable[[Request], Any],
        incarnation: int = 0,
    ) -> None:
        super().__init__(pool, costs, context_length, make_sampler, incarnation)
        self.traits = Traits.of_block(shape.slots)
        self._shape = shape

    def plan(self) -> Step | None:
        step, starved = Step(), set()
        frontiers = self._frontiers()
        for tree in self.trees.values():
            wants_block = bool(frontiers[tree])
            if tree.table.reuse():
                self._has_news = True  # The target need not send the features that the prefix cache had.
            if not self._plan_block(tree, wants_block, step):
                starved.add(tree)
        self._note_starved(starved)
        return step if step.expansions else None

    def _record(self, expansion: Expansion, result: Block | None) -> None:
        """Add a block to its tree, as far as the target's thresholds want it."""
        tree, segment = expansion.tree, expansion.segment
        if result is None:  # It read features.
            tree.table.advance(segment.end)
            return
        while frontier := tree.frontier():
            path = frontier[0].path
            if len(path) >= segment.outputs:
                break
            tree.expand(path, self._calibration.merge(tree, path, result(path)))

    def _plan_block(self, tree: DraftTree, wants_block: bool, step: Step) -> bool:
        """Add the unread features to the step, and a block if no more are missing. Returns whether there was room."""
        table = tree.table
        last = len(tree.tokens) - 1  # The block starts here. The target has no features for this position yet.
        start = end = table.computed
        # Near the end of the request or of the context, a block loses slots from its end.
        rows = min(self._shape.rows, tree.request.max_length - last, self.context_length - last)
        slots = self._shape.slots - (self._shape.rows - rows)
        # Pages are taken for the whole text before its features come, so that none are asked for that would not fit.
        if slots < 1 or not table.reserve(last + rows):
            return False
        if (unread := tree.unread_features(last)) is not None:
            end += len(unread)
            segment = Segment(tree.tokens[start:end], start, table.pages, outputs=0)
            step.expansions.append(Expansion(tree, (), segment, unread))
        if wants_block and end == last:
            tokens = [tree.tokens[last]] + [self._shape.mask] * (rows - 1)
            step.expansions.append(Expansion(tree, (), Segment(tokens, last, table.pages, outputs=slots)))
        return True

    def _draft(self, tree: DraftTree) -> Draft:
        has_room = tree not in self._starved
        return replace(super()._draft(tree), features_read=tree.table.computed if has_room else None)
