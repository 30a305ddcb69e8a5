"""The decisions of a block drafter, which reads the target's features and fills a whole window in one pass.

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
from foredraft.decoding.protocol import Draft, DrafterCosts, Features, Guess, Sync
from foredraft.decoding.request import Request

Block = Callable[[Path], list[Guess]]  # What a finished pass guesses after a path, which is shorter than the block.


class BlockShape(NamedTuple):
    rows: int  # The last committed token, and then masks.
    slots: int  # How many of those rows, counted from the end, guess a token.
    mask: int


class BlockPlanner(Planner):
    def __init__(
        self,
        pool: PagePool,
        pace: DrafterCosts,
        shape: BlockShape,
        context_length: int,
        make_sampler: Callable[[Request], Any],
        incarnation: int = 0,
    ) -> None:
        super().__init__(pool, pace, context_length, make_sampler, incarnation)
        self._shape = shape
        self._features: dict[int, Features] = {}  # Of the newest `Sync`.

    def receive(self, sync: Sync) -> None:
        if sync.stamp > self._heard:
            self._features = {key: update.features for key, update in sync.updates.items() if update.features}
        super().receive(sync)

    def plan(self) -> Step | None:
        step, starved = Step(), set()
        for key, tree in self.trees.items():
            wanted = bool(self._follow_hints(tree))
            self._news |= bool(tree.table.reuse())
            if not self._read_features(tree, self._features.get(key), wanted, step):
                starved.add(tree)
        return self._conclude(step, starved)

    def record(self, step: Step, results: list[Block | None]) -> None:
        """A block is cut where the target's order says that one more token no longer pays."""
        for expansion, block in zip(step.expansions, results, strict=True):
            tree, segment = expansion.tree, expansion.segment
            if block is None:
                tree.table.advance(segment.end)
                continue
            while (frontier := tree.frontier()) and len(path := frontier[0][1]) < segment.outputs:
                tree.expand(path, self._calibration.merge(tree, path, block(path)))
        self._news = True

    def _read_features(self, tree: DraftTree, features: Features | None, wants_block: bool, step: Step) -> bool:
        """Read what has come and, if that is all up to the last token, draft. Returns whether there was room."""
        table, anchor = tree.table, len(tree.tokens) - 1
        start = end = table.computed
        if features and features.start <= start:
            end = max(min(features.start + len(features.rows), anchor), start)
        rows = min(self._shape.rows, tree.request.max_length - anchor, self.context_length - anchor)
        slots = rows - (self._shape.rows - self._shape.slots)
        drafts = wants_block and end == anchor
        if slots < 1 or not table.reserve(end + rows * drafts):
            return False
        if features and end > start:
            segment = Segment(tree.tokens[start:end], start, table.pages, 0)
            unread = features.rows[start - features.start : end - features.start]
            step.expansions.append(Expansion(tree, (), segment, unread))
        if drafts:
            tokens = [tree.tokens[-1], *[self._shape.mask] * (rows - 1)]
            step.expansions.append(Expansion(tree, (), Segment(tokens, anchor, table.pages, slots)))
        return True

    def _draft(self, tree: DraftTree) -> Draft:
        return replace(super()._draft(tree), features=tree.table.computed)
