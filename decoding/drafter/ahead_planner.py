"""The decisions of a block drafter that reads only tokens, such as D3D: one step drafts for each likely verdict.

While the target verifies a b c after t, and x and y are the runners-up of a and c, a step may have these segments:

    text      t a b         causal, in the pages of the text
    blocks      x _ _ _     each in pages of its own, forked off those
                    y _ _ _

A runner-up that the target verifies too is followed by one more token of the verdict. That is its block's first slot,
and the other slots are the window. A window ends with its block, as a second step for its end would seldom pay.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.decoding.drafter.ahead_tree import AheadTree, FilledBlock
from foredraft.decoding.drafter.block_planner import BlockShape
from foredraft.decoding.drafter.planner import Expansion, Planner, Step, moved_towards
from foredraft.decoding.drafter.tree import DraftTree, Path, Tip
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import Draft, DrafterCosts, Traits
from foredraft.decoding.request import Request


class AheadPlanner(Planner):
    """Plans two kinds of expansion: a causal one with no outputs reads tokens, and one with outputs is a block."""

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
        self.traits = Traits(tokens_per_step=shape.slots, max_window=shape.slots)
        self._shape = shape
        self._scratch: list[int] = []  # The pages of the step that is being planned.

    def plan(self) -> Step | None:
        step = super().plan()
        while self._scratch:  # Nothing takes a page before the step has run.
            self.pool.release(self._scratch.pop())
        return step

    def observe_step(self, step: Step, seconds: float) -> None:
        """Learn what blocks cost with the host's part, from which the target tells how many fit into a pass."""
        blocks = sum(expansion.segment.outputs > 0 for expansion in step.expansions)
        rows = sum(len(expansion.segment.tokens) for expansion in step.expansions)
        if (costs := self._costs) and 0 < rows <= 2 * self._shape.rows * blocks:
            expected = costs.per_step + costs.per_window * blocks
            correction = moved_towards(seconds, expected) - expected
            if blocks == 1:  # It says nothing of what another would add.
                self._costs = costs._replace(per_step=max(costs.per_step + correction, 0))
            else:
                self._costs = costs._replace(per_window=max(costs.per_window + correction / blocks, 0))

    def _new_tree(self, request: Request, sampler: Any) -> DraftTree:
        return AheadTree(request, sampler, self.pool, self.make_sources(request))

    def _follow_hints(self, tree: DraftTree) -> list[Tip]:
        """Grow the tree from hints and from the blocks that it has. Returns the tips that need a block of their own."""
        assert isinstance(tree, AheadTree)
        while True:
            tips = super()._follow_hints(tree)
            grown = [self._follow_block(tree, tip) for tip in tips if _is_on_the_main_line(tree, tip)]
            if not any(grown):
                break
            self._has_news = True
        if tree.params.verifying is None:
            return [tip for tip in tips if not _goes_on_with(tree, tip, tree.block_above(tip.path))]
        # A second step would not be back before the verdict, and would hold up the block that a miss needs.
        if tree.has_had_its_step or not tree.params.max_branches:
            return []
        unanchored = (tip for tip in tips if not _is_anchor(tree, tip.path))
        return sorted(unanchored, key=attrgetter("chance"), reverse=True)

    def _follow_block(self, tree: AheadTree, first: Tip) -> bool:
        """Expand a tip and its proposals from the block above, as far as they are wanted. False if it did none."""
        block, tip = tree.block_above(first.path), first
        if not block or not _goes_on_with(tree, tip, block):
            return False
        while tree.position_of(tip.path) < block.anchor + block.slots:
            path, chance = tip.path, tip.chance * tip.survival
            children = self._calibration.merge(tree, path, block.guess(path, chance))
            tree.expand(path, children)
            below = children and tree.tip_at(children[0])
            if not below or not _is_on_the_main_line(tree, below):
                return True
            tip = below
        return tip is not first

    def _record(self, expansion: Expansion, result: FilledBlock | None) -> None:
        """Keep a block. The next plan makes nodes of it, if the target wants them."""
        tree = expansion.tree
        assert isinstance(tree, AheadTree)
        if result:
            tree.blocks[expansion.path] = result
        elif not expansion.path:  # The last token is left unread, as it may yet be an anchor.
            tree.table.advance(min(expansion.segment.end, len(tree.tokens) - 1))

    def _plan_reading(self, tree: DraftTree, rows: int, step: Step) -> bool:
        """Add the root's block if `rows` reach it and it is wanted, and else only those of the text before it."""
        table = tree.table
        if rows == table.pending and (tips := self._follow_hints(tree)):
            return self._plan_growth(tree, tips, step)
        rows = min(rows, table.pending - 1)
        if len(tree.tokens) >= self.context_length or not table.reserve(table.computed + rows):
            return False
        self._plan_text(tree, (), tree.tokens[table.computed :][:rows], table.computed, table.pages, step)
        return True

    def _plan_growth(self, tree: DraftTree, frontier: list[Tip], step: Step) -> bool:
        """Add a block for each of the likeliest tips. Returns False if one that is surely needed has no room."""
        assert isinstance(tree, AheadTree)
        table, is_needed = tree.table, any(tip.chance == 1 for tip in frontier)
        tips = [tip for tip in frontier if self._rows(tree, tip.path) > 1][: tree.params.max_branches or 1]
        if not tips:
            return not is_needed
        # The deepest anchor's path and block go into the pages of the text. The others share as much as they can.
        trunk = max(tips, key=lambda tip: len(tip.path))
        if not table.reserve(tree.position_of(trunk.path) + self._rows(tree, trunk.path)):
            return not is_needed
        tree.has_had_its_step = True
        known = [*tree.tokens[table.computed :], *(node.token for node in trunk.path)]
        self._plan_text(tree, (), known[:-1], table.computed, table.pages, step)
        self._plan_block(tree, trunk, table.pages, step)
        for tip in tips:
            if tip is not trunk:
                self._plan_branch(tree, tip, trunk.path, step)
        return True

    def _plan_branch(self, tree: AheadTree, tip: Tip, trunk: Path, step: Step) -> None:
        """Add a block in pages of its own, after whatever of its path is not the trunk's, if there is room to spare."""
        path = tip.path
        shared = next(depth for depth, node in enumerate(path) if node is not trunk[depth])
        start, end = len(tree.tokens) + shared, tree.position_of(path) + self._rows(tree, path)
        first_page, slot = divmod(start, PAGE_SIZE)
        if self.pool.available - (count := pages_for(end) - first_page) < len(self.trees):
            return
        self._scratch += [self.pool.take() for _ in range(count)]
        pages = tree.table.pages[:first_page] + self._scratch[-count:]
        fork = tree.table.pages[first_page] if slot else None
        between = [node.token for node in path[shared:-1]]
        self._plan_text(tree, path[:-1], between, start, pages, step, fork)
        self._plan_block(tree, tip, pages, step, None if between else fork)

    def _plan_text(
        self,
        tree: DraftTree,
        path: Path,
        tokens: Sequence[int],
        start: int,
        pages: Sequence[int],
        step: Step,
        fork: int | None = None,
    ) -> None:
        if tokens:
            step.expansions.append(Expansion(tree, path, Segment(tokens, start, pages, 0, fork, causal=True)))

    def _plan_block(self, tree: AheadTree, tip: Tip, pages: Sequence[int], step: Step, fork: int | None = None) -> None:
        slots = self._rows(tree, tip.path) - 1
        tokens = [tree.end_of(tip.path).token] + [self._shape.mask] * slots
        segment = Segment(tokens, tree.position_of(tip.path), pages, slots, fork)
        step.expansions.append(Expansion(tree, tip.path, segment, chance=tip.chance))

    def _rows(self, tree: AheadTree, path: Path) -> int:
        """The rows of a block at the end of `path`. Near the end of the request or of the context it loses slots."""
        return min(self._shape.rows, min(tree.request.max_length, self.context_length) - tree.position_of(path))

    def _draft(self, tree: DraftTree) -> Draft:
        assert isinstance(tree, AheadTree)
        draft = super()._draft(tree)
        is_waiting = tree.params.verifying is None  # If so, it must learn that no tip is going to get a block.
        has_ended = is_waiting and all(_goes_on_with(tree, tip, tree.block_above(tip.path)) for tip in tree.frontier())
        return replace(draft, guesses=tree.pack(), stuck=draft.stuck or has_ended)


def _is_anchor(tree: AheadTree, path: Path) -> bool:
    return path in tree.blocks and tree.blocks[path].anchor == tree.position_of(path)


def _is_on_the_main_line(tree: AheadTree, tip: Tip) -> bool:
    """Whether the tip is in the window that the target waits for, or is one of the proposals that it verifies."""
    if tree.params.verifying is None or tip.verifying:
        return True
    if tip.verifying is None or not tip.path or _is_anchor(tree, tip.path):  # An anchor's sketch says more than a slot.
        return False
    siblings = tree.end_of(tip.path[:-1]).children or []
    return siblings[0] is tip.path[-1]  # The last proposal, rather than a runner-up.


def _goes_on_with(tree: AheadTree, tip: Tip, block: FilledBlock | None) -> bool:
    """Whether a tip should go on with this block. A new window does only if it loses no more than one slot by that."""
    if block is None:
        return False
    begins_a_window = not tip.path and not tip.verifying
    return not begins_a_window or tree.position_of(()) - block.anchor < min(2, block.slots)
