"""The drafter's decisions: which nodes of which trees to expand next, and when to tell the target.

One step of the drafter's loop is

    step = planner.plan()                       # None: sleep until a `Sync` comes.
    drafts = planner.report(step, last_step)    # These two come before the step or during it,
    planner.anticipate(step)                    # so that the target need not wait for it.
    results = propose(runner, step, ...)        # The model runs.
    planner.record(step, results)
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from foredraft.decoding.batch import Segment
from foredraft.decoding.drafter.calibration import Calibration
from foredraft.decoding.drafter.lookup import Source, sources_for
from foredraft.decoding.drafter.tree import DraftTree, Path, Tip
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import NEVER, Draft, DrafterCosts, DraftParams, Drafts, Stamp, Sync, Traits, Update
from foredraft.decoding.request import Request

SURE_HINT = 0.93  # A hint with this confidence is taken without a step of the model.
MIN_CHANCE_FOR_HINTS = 0.1
STEP_LEARNING_RATE, MAX_STEP_RATIO = 0.05, 2  # One stall counts as no more than so many usual steps.
FIRST_PER_REQUEST = 0.0001  # Seconds. Low, since the target stops drafting for a batch if this seems too dear.
PREFILL_SECONDS = 0.05  # How long a step may spend reading prompts,
MIN_PREFILL_ROWS, MAX_PREFILL_ROWS = 32, 512  # within these bounds.
CATCH_UP_ROWS = 20  # A verdict's worth of unread text is not a prompt, and never queues behind one.
MAX_TOKENS_LEARNED = 256  # Of one `Sync`. A request that is resumed may bring a great many.


class Expansion(NamedTuple):
    """One segment of a draft step. If it has an output, that guesses what follows the tree's text and `path`."""

    tree: DraftTree
    path: Path
    segment: Segment
    features: Any = None  # [the segment's tokens, width], for a drafter that reads them in place of the tokens.
    chance: float = 1.0  # That the text will pass through the end of `path`.

    @property
    def is_worth_a_lookup(self) -> bool:
        """Whether to merge hints into its guesses. Most branches are too unlikely to repay the host's time."""
        return self.chance >= MIN_CHANCE_FOR_HINTS or self.path[-1].agrees_with_hint


@dataclass
class Step:
    """One pass of the draft model."""

    expansions: list[Expansion] = field(default_factory=list)

    @property
    def awaited(self) -> bool:
        """Whether the target is waiting for any of it, rather than running a pass of its own."""
        return any(expansion.tree.params.verifying is None for expansion in self.expansions)


class Planner:
    """Plans for a model that guesses one token a step, or for hints alone."""

    traits = Traits()

    def __init__(
        self,
        pool: PagePool,
        costs: DrafterCosts | None,
        context_length: int,
        make_sampler: Callable[[Request], Any],
        incarnation: int = 0,
        make_sources: Callable[[Request], list[Source]] = sources_for,
    ) -> None:
        self.pool = pool
        self.context_length = context_length
        self.make_sources = make_sources
        self.trees: dict[int, DraftTree] = {}  # By the target's keys.
        # Told of an exception that concerns one request. If it returns, that request is declined and the rest go on.
        self.on_failure: Callable[[Request, Exception], None] = _raise
        self._declined: set[int] = set()  # Keys, until the target stops sending them.
        self._costs = costs  # None if there is no draft model, but only hints.
        self._bare_step_seconds = costs.per_step if costs else 0.0  # As timed at load.
        # It may return None for "not yet". The request then goes unacknowledged, and is sent again.
        self._make_sampler = make_sampler
        self._last_sent = Stamp(incarnation, 0)
        self._last_received = NEVER
        self._has_news = False  # Since the last report.
        self._unanswered_syncs = 0
        self._starved: set[DraftTree] = set()  # Their main line found no page or no context in the last step.
        self._calibration = Calibration()

    def receive(self, sync: Sync) -> None:
        """Bring the trees into line with the target's message, unless it is outdated."""
        if sync.stamp <= self._last_received:
            return
        target_restarted = sync.stamp.incarnation != self._last_received.incarnation
        self._last_received = sync.stamp
        self._has_news = True
        self._unanswered_syncs += 1
        for key in [key for key in self.trees if target_restarted or key not in sync.updates]:
            self.trees.pop(key).release()
        self._declined = set() if target_restarted else self._declined & sync.updates.keys()
        for key, update in sync.updates.items():
            if update.request and key not in self.trees and key not in self._declined:
                self._open(key, update.request)
            if tree := self.trees.get(key):
                try:
                    self._apply(update, tree)
                except Exception as error:
                    self._give_up(tree, error)

    def plan(self) -> Step | None:
        """The model's next step, with its pages reserved. None if it has nothing to do."""
        frontiers = self._frontiers()
        if self._costs is None:
            return None
        step, starved = Step(), set()
        prefill_budget = _prefill_budget(self._costs)
        for tree in sorted(self.trees.values(), key=lambda tree: tree.table.pending):
            if tree.root.children is not None:
                had_room = self._plan_growth(tree, frontiers[tree], step)
            else:
                tree.table.reuse()
                rows = tree.table.pending
                if rows > CATCH_UP_ROWS:
                    rows = min(rows, prefill_budget)
                    prefill_budget -= rows
                had_room = self._plan_reading(tree, rows, step)
            if not had_room:
                starved.add(tree)
        self._note_starved(starved)
        return step if step.expansions else None

    def report(self, next_step: Step | None, last_step: Step | None) -> Drafts | None:
        """The message to send between these two steps. None if there is no news, or the target could not use it."""
        if not self._has_news:
            return None
        # A second `Sync` shows that the target is not waiting after all.
        if _windows_are_unfinished(next_step, last_step) and self._unanswered_syncs < 2:
            return None
        self._has_news = False
        self._unanswered_syncs = 0
        self._last_sent = self._last_sent.next()
        drafts = {key: self._draft(tree) for key, tree in self.trees.items()}
        costs = self._costs or DrafterCosts()
        return Drafts(self._last_sent, self._last_received, drafts, self.traits, costs, frozenset(self._declined))

    def anticipate(self, step: Step) -> None:
        """Look up the hints that `record` will need. It only saves time, if it is called while a device works."""
        for expansion in step.expansions:
            if expansion.segment.outputs and expansion.is_worth_a_lookup:
                with suppress(Exception):  # `record` meets it again.
                    self._calibration.best_hint(expansion.tree, expansion.path)

    def record(self, step: Step, results: list[Any]) -> None:
        """Add a step's guesses to the trees.

        Each expansion has a result for `_record`, or the exception that its request's sampler raised.
        """
        failures: dict[DraftTree, Exception] = {}
        for expansion, result in zip(step.expansions, results, strict=True):
            try:
                if isinstance(result, Exception):
                    raise result
                self._record(expansion, result)
            except Exception as error:
                failures[expansion.tree] = error
        for tree, failure in failures.items():  # Only now, as a tree may have several expansions.
            self._give_up(tree, failure)
        self._has_news = True

    def observe_step(self, step: Step, seconds: float) -> None:
        """Note how long a whole turn of the loop took. The costs from the load leave out the host's part of it."""
        if not (costs := self._costs) or any(len(e.segment.tokens) > CATCH_UP_ROWS for e in step.expansions):
            return
        per_request = max(seconds - self._bare_step_seconds, 0) / max(len(self.trees), 1)
        costs = costs._replace(per_request=moved_towards(per_request, costs.per_request or FIRST_PER_REQUEST))
        grows_awaited_windows = all(e.path and e.tree.params.verifying is None for e in step.expansions)
        if grows_awaited_windows:
            rows = costs.per_window * len(step.expansions)
            costs = costs._replace(per_step=max(moved_towards(seconds, costs.per_step + rows) - rows, 0))
        self._costs = costs

    def _record(self, expansion: Expansion, result: Any) -> None:
        """Add one expansion's result: a list of `Guess`, best first, whose confidences are not calibrated yet."""
        tree, path, segment = expansion.tree, expansion.path, expansion.segment
        tree.table.advance(tree.table.computed if path else segment.end)  # With no path, it read committed text.
        if segment.outputs:
            tree.expand(path, self._calibration.merge(tree, path, result, expansion.is_worth_a_lookup))

    def _open(self, key: int, request: Request) -> None:
        """Give a new request its tree, unless its sampler is not ready."""
        request = _without_copies(request, (tree.request for tree in self.trees.values()))
        try:
            if sampler := self._make_sampler(request):
                self.trees[key] = self._new_tree(request, sampler)
        except Exception as error:
            self._decline(key, request, error)

    def _new_tree(self, request: Request, sampler: Any) -> DraftTree:
        return DraftTree(request, sampler, self.pool, self.make_sources(request))

    def _give_up(self, tree: DraftTree, error: Exception) -> None:
        """Drop a tree, and decline its request."""
        key = next(key for key, other in self.trees.items() if other is tree)
        self.trees.pop(key).release()
        self._decline(key, tree.request, error)

    def _decline(self, key: int, request: Request, error: Exception) -> None:
        self.on_failure(request, error)
        self._declined.add(key)
        self._has_news = True

    def _apply(self, update: Update, tree: DraftTree) -> None:
        """Commit the tokens that are new to the tree, and take the target's new parameters and features."""
        tree.features = update.features
        if update.start > len(tree.tokens):
            # The target counts on tokens that only an earlier tree of this request had. The next report corrects it.
            tree.follow(DraftParams())
            return
        if new_tokens := update.tokens[len(tree.tokens) - update.start :]:
            for index, token in enumerate(new_tokens):
                if len(new_tokens) - index <= MAX_TOKENS_LEARNED:
                    self._calibration.learn(tree, token)
                tree.commit(token)
            tree.drop_guesses_if_behind()
        tree.follow(update.params)

    def _frontiers(self) -> dict[DraftTree, list[Tip]]:
        """Follow the hints in every tree, and return what is left for the model in each."""
        frontiers = {}
        for tree in list(self.trees.values()):
            try:
                frontiers[tree] = self._follow_hints(tree)
            except Exception as error:
                self._give_up(tree, error)
        return frontiers

    def _follow_hints(self, tree: DraftTree) -> list[Tip]:
        """Grow the tree wherever that takes no model. Returns the frontier that is left for the model."""
        while True:
            frontier, grown = tree.frontier(), False
            for tip in frontier:
                path = tip.path
                model_could = self._costs is not None and tree.model_can_expand(path)
                if model_could and path and not path[-1].agrees_with_hint:
                    continue  # A sure hint goes on from a long match, which would have given this node too.
                hint = self._calibration.best_hint(tree, path)
                if not model_could or (hint and hint.confidence >= SURE_HINT):
                    tree.expand(path, [hint] if hint else [])
                    grown = True
            if not grown:
                return frontier
            self._has_news = True

    def _plan_reading(self, tree: DraftTree, rows: int, step: Step) -> bool:
        """Add the next `rows` unread tokens of the text to the step. Returns whether there was room."""
        table = tree.table
        rows = table.chunk(rows)
        start, end = table.computed, table.computed + rows
        if len(tree.model_text) > self.context_length or not table.reserve(end):
            return False
        if rows:
            outputs = 1 if end == len(tree.model_text) else 0
            step.expansions.append(Expansion(tree, (), table.segment(tree.model_text[start:end], outputs)))
        return True

    def _plan_growth(self, tree: DraftTree, frontier: list[Tip], step: Step) -> bool:
        """Add as much of the frontier to the step as fits. Returns False if a node that is surely needed did not."""
        for tip in frontier:
            path, is_branch = tip.path, tip.chance < 1
            if is_branch and tree.table.room_for_branches <= len(self.trees):
                break  # Branches leave room for each request's main line.
            segments = tree.allocate(path) if tree.length_after(path) <= self.context_length else ()
            if not segments:
                return is_branch
            for segment in segments:
                step.expansions.append(Expansion(tree, path, segment, chance=tip.chance))
        return True

    def _note_starved(self, starved: set[DraftTree]) -> None:
        if starved != self._starved:
            self._has_news = True  # The target must learn whom not to wait for.
        self._starved = starved

    def _draft(self, tree: DraftTree) -> Draft:
        reading_a_prompt = tree.root.children is None and tree.table.pending > CATCH_UP_ROWS
        backlog = tree.table.pending if reading_a_prompt else 0
        stuck = tree in self._starved or tree.last_proposal().children == []
        return Draft(len(tree.tokens), tree.root.pack(), backlog, stuck)


def moved_towards(seconds: float, expected: float) -> float:
    """An expected time, moved a little towards one that was measured."""
    return expected + STEP_LEARNING_RATE * (min(seconds, MAX_STEP_RATIO * expected) - expected)


def _raise(request: Request, error: Exception) -> None:
    raise error


def _without_copies(request: Request, known: Iterable[Request]) -> Request:
    """The request, with the large fields of another choice of its call. Each `Sync` brings copies of its own."""
    for other in known:
        large = {
            name: getattr(other, name)
            for name in ("sampling", "grammar", "prediction", "memory", "prompt", "drafter_prompt")
        }
        if all(getattr(request, name) == value for name, value in large.items()):
            return replace(request, **large)
    return request


def _prefill_budget(costs: DrafterCosts) -> int:
    """How many rows of prompts one step may have."""
    rows = int((PREFILL_SECONDS - costs.per_step) / max(costs.per_prompt_token, 1e-9))
    return min(max(rows, MIN_PREFILL_ROWS), MAX_PREFILL_ROWS)


def _windows_are_unfinished(next_step: Step | None, last_step: Step | None) -> bool:
    """Whether the target is waiting, and the last step only added to windows that the next one grows further."""
    if next_step is None:
        return False
    growing = {e.tree for e in next_step.expansions if e.tree.params.verifying is None}
    last_expansions = last_step.expansions if last_step else []
    return bool(growing) and all(e.tree in growing and e.segment.outputs for e in last_expansions)
