"""The drafter's decisions: which nodes of which trees to expand next, and when to tell the target.

A step is `plan`, run the model, `record`, `report`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from foredraft.decoding.batch import Segment
from foredraft.decoding.drafter.calibration import Calibration
from foredraft.decoding.drafter.tree import DraftTree, Path
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import NEVER, Draft, DrafterCosts, DraftParams, Drafts, Stamp, Sync
from foredraft.decoding.request import Request

SURE_HINT = 0.93  # A hint this good is not worth a step of the model.
CHUNK_SECONDS = 0.05  # How long a step may spend reading prompts.
CHUNK_ROWS = (32, 512)
CATCH_UP_ROWS = 20  # A verdict's worth of unread text is not a prompt, and never queues behind one.


@dataclass(frozen=True)
class Expansion:
    """Guess what follows the tree's text and `path`, if the segment has an output."""

    tree: DraftTree
    path: Path
    segment: Segment
    features: Any = None  # For a block drafter: the rows to read in place of the segment's tokens.


@dataclass
class Step:
    expansions: list[Expansion] = field(default_factory=list)

    @property
    def awaited(self) -> bool:
        """Whether the target is waiting for any of it, rather than running a pass of its own."""
        return any(expansion.tree.order.verifying is None for expansion in self.expansions)


class Planner:
    def __init__(
        self,
        pool: PagePool,
        pace: DrafterCosts | None,
        context_length: int,
        make_sampler: Callable[[Request], Any],
        incarnation: int = 0,
    ) -> None:
        """`pace` is None if there is no draft model, but only hints.

        `make_sampler` may return None for not yet; the request then goes unacknowledged, and is sent again.
        """
        self.pool = pool
        self.trees: dict[int, DraftTree] = {}
        self._pace = pace
        self.context_length = context_length
        self._make_sampler = make_sampler
        self._sent = Stamp(incarnation, 0)
        self._heard = NEVER
        self._news = False
        self._unanswered = 0  # Syncs since the last report.
        self._starved: set[DraftTree] = set()  # Their main line found no room in the last step.
        self._calibration = Calibration()

    def receive(self, sync: Sync) -> None:
        if sync.stamp <= self._heard:
            return
        same_target = sync.stamp.incarnation == self._heard.incarnation
        self._heard, self._news = sync.stamp, True
        self._unanswered += 1
        for key in [key for key in self.trees if not same_target or key not in sync.updates]:
            self.trees.pop(key).release()
        for key, update in sync.updates.items():
            if key not in self.trees and update.request and (sampler := self._make_sampler(update.request)):
                self.trees[key] = DraftTree(update.request, sampler, self.pool)
            if (tree := self.trees.get(key)) is None:
                continue
            if update.start > len(tree.tokens):  # It builds on what an earlier life of this request acknowledged.
                tree.order = DraftParams()
                continue
            if fresh := update.tokens[len(tree.tokens) - update.start :]:
                for token in fresh:
                    self._calibration.learn(tree, token)
                    tree.commit(token)
                tree.reopen()
            tree.order = update.order

    def plan(self) -> Step | None:
        frontiers = {tree: self._follow_hints(tree) for tree in self.trees.values()}
        if self._pace is None:
            return None
        step, starved = Step(), set()
        least, most = CHUNK_ROWS
        budget = min(max(int((CHUNK_SECONDS - self._pace.step) / max(self._pace.read, 1e-9)), least), most)
        for tree in sorted(self.trees.values(), key=lambda tree: tree.table.pending):
            if tree.root.children is not None:
                fits = self._grow(tree, frontiers[tree], step)
            else:
                tree.table.reuse()
                pending = tree.table.pending
                rows = pending if pending <= CATCH_UP_ROWS else min(pending, budget)
                budget -= rows if pending > CATCH_UP_ROWS else 0
                fits = self._read(tree, rows, step)
            if not fits:
                starved.add(tree)
        return self._conclude(step, starved)

    def record(self, step: Step, results: list[Any]) -> None:
        """A result is the proposal and its runners-up, each with the model's own belief as its confidence."""
        for expansion, guesses in zip(step.expansions, results, strict=True):
            tree, path, segment = expansion.tree, expansion.path, expansion.segment
            if not path:
                tree.table.advance(segment.end)
            if segment.outputs:
                tree.expand(path, self._calibration.merge(tree, path, guesses))
        self._news = True

    def report(self, coming: Step | None, last: Step | None) -> Drafts | None:
        """The message to send between the `last` step and the `coming` one.

        While every window is still growing and the target waits for all of them, a message would only cost time.
        A second `Sync` shows that it is not waiting after all.
        """
        growing = {e.tree for e in coming.expansions if e.tree.order.verifying is None} if coming else set()
        quiet = growing and all(e.tree in growing and e.segment.outputs for e in (last.expansions if last else ()))
        if (quiet and self._unanswered < 2) or not self._news:
            return None
        self._news, self._unanswered = False, 0
        self._sent = self._sent._replace(number=self._sent.number + 1)
        drafts = {key: self._draft(tree) for key, tree in self.trees.items()}
        return Drafts(self._sent, self._heard, drafts, self._pace or DrafterCosts())

    def _conclude(self, step: Step, starved: set[DraftTree]) -> Step | None:
        self._news |= starved != self._starved
        self._starved = starved
        return step if step.expansions else None

    def _follow_hints(self, tree: DraftTree) -> list[tuple[float, Path]]:
        """Grow the tree wherever that takes no model. Returns what is left of its frontier."""
        grown = True
        while grown:
            grown, frontier = False, tree.frontier()
            for _, path in frontier:
                hint = self._calibration.best_hint(tree, path)
                if self._pace is None or not tree.reachable(path) or (hint and hint.confidence >= SURE_HINT):
                    tree.expand(path, [hint] if hint else [])
                    grown = self._news = True
        return frontier

    def _draft(self, tree: DraftTree) -> Draft:
        backlog = tree.table.pending if tree.table.pending > CATCH_UP_ROWS and tree.root.children is None else 0
        stuck = tree in self._starved or tree.main_tip().children == []
        return Draft(len(tree.tokens), tree.root.pack(), backlog, stuck)

    def _read(self, tree: DraftTree, rows: int, step: Step) -> bool:
        table, end = tree.table, tree.table.computed + rows
        if len(tree.tokens) > self.context_length or not table.reserve(end):
            return False
        if rows:
            segment = Segment(
                tree.tokens[table.computed : end], table.computed, table.pages, int(rows == table.pending)
            )
            step.expansions.append(Expansion(tree, (), segment))
        return True

    def _grow(self, tree: DraftTree, frontier: list[tuple[float, Path]], step: Step) -> bool:
        """Returns whether the main line had room."""
        for chance, path in frontier:
            # Branches leave a page for each request's main line.
            if chance < 1 and self.pool.available <= len(self.trees):
                break
            if len(tree.tokens) + len(path) > self.context_length or not (segment := tree.place(path)):
                return chance < 1
            step.expansions.append(Expansion(tree, path, segment))
        return True
