"""The drafter's copy of one request: the committed text, and a tree of guesses that hangs from its end.

*Expanding* a node runs its token through the draft model, which gives it keys and values, and children. Those keys
and values go into the parent's page if no sibling is there yet, and else into a copy of it. So a branch costs one
page, and when the target commits a node's token, the text simply takes over the node's page.

A node can also get its child from a hint, without the model. It then has no page, and so neither can any below it.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.drafter.lookup import Source
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import Distribution, DraftParams, Features, PackedGuess, TokenTree
from foredraft.decoding.request import Request

MIN_SENT_CONFIDENCE = 0.05  # A runner-up that is no likelier, and has no children, is not sent to the target.


@dataclass(eq=False, slots=True)
class Node:
    """A guess, as the drafter holds it."""

    token: int
    confidence: float = 1.0  # The chance that it comes next, given that its parent did.
    kind: Hashable = None  # Guesses of one kind share a hit rate, by which they are calibrated.
    distribution: Distribution | None = None
    hinted: bool = False  # No model had a say in it.
    agrees_with_hint: bool = False  # A source's hint gave it, or would have.
    children: list["Node"] | None = None  # None until it is expanded; empty at a dead end. The first is the proposal.
    page: int | None = None  # A reference that it holds, if the model expanded it. The root's has gone to the text.
    segment: Segment | None = None  # That expanded it, for as long as it has its page.
    earlier_segments: Sequence[Segment] = ()  # If the model reads it as several tokens: the rows before that one.
    packed: tuple[PackedGuess, ...] | None = None  # What `pack` gave, until something below changes.
    hints: list["Node"] | None = None  # At what follows it, the most confident first. None until they are looked up.

    def child(self, token: int) -> "Node | None":
        for child in self.children or ():
            if child.token == token:
                return child
        return None

    def has_a_child_with_a_page(self) -> bool:
        return any(child.page is not None for child in self.children or ())

    def pack(self) -> tuple[PackedGuess, ...]:
        """The subtrees of its children, as they are sent to the target."""
        if self.packed is None:
            self.packed = tuple(
                (child.token, child.confidence, child.pack() if child.children else (), child.distribution)
                for rank, child in enumerate(self.children or ())
                if rank == 0 or child.children or child.confidence > MIN_SENT_CONFIDENCE
            )
        return self.packed


Path = tuple[Node, ...]  # From a child of the root down. The empty path stands for the root.


class Tip(NamedTuple):
    """A node that the target wants expanded."""

    chance: float  # That the text will pass through it. What the target is waiting for counts as certain.
    path: Path
    verifying: TokenTree | None = None  # If the target's pass has a row for it, the drafts that follow it there.
    # Otherwise it is in a window for a later pass.
    length: int = 0  # The proposals of that window up to here.
    survival: float = 1.0  # The chance that all of those are accepted.


class DraftTree:
    """One request's text, guesses and pages."""

    def __init__(
        self, request: Request, sampler: Any, pool: PagePool, sources: list[Source], model_prompt: Sequence[int] = ()
    ) -> None:
        """`model_prompt` is for a model that reads other tokens than the target's. A subclass extends `model_text`."""
        self.request = request
        self.sampler = sampler  # The model's state for this request. The core only keeps it alive.
        self.tokens = list(request.prompt)  # The committed text, as far as the target has sent it.
        self.model_text = list(model_prompt) or self.tokens  # The same, as the model reads it.
        self.table = pool.table(self.model_text, request.cache_salt, model_prompt or request.prompt)
        self.root = Node(self.tokens[-1])  # The last committed token.
        self.sources = sources  # Of hints.
        self.hit_rates: defaultdict[Hashable, DecayingMean] = defaultdict(DecayingMean)  # Of its guesses, by kind.
        self.params = DraftParams()  # The target's newest,
        self.features: Features | None = None  # and what came with them, for a model that reads features.
        self._pool = pool
        self._tips: dict[Node, Tip] | None = None  # Kept up as nodes are expanded; None if they must be found anew.

    def follow(self, params: DraftParams) -> None:
        """Draft by these parameters from now on."""
        self.params, self._tips = params, None

    def commit(self, token: int) -> None:
        """Append a token to the text. If it was guessed, its subtree and its page are kept; the rest is dropped."""
        new_root = self.root.child(token) or Node(token)
        for child in self.root.children or ():
            if child is not new_root and child.page is not None:
                self._release_pages(child)
        self.tokens.append(token)
        self.root, self._tips = new_root, None
        if new_root.segment:
            self.table.adopt_branch(new_root.segment)
            self.table.advance(len(self.model_text))
            new_root.page = new_root.segment = None

    def drop_guesses_if_behind(self) -> None:
        """Forget the guesses if the model has not read the whole text, so that it reads on and guesses afresh."""
        if self.table.pending:
            self.root.children = self.root.packed = self.root.hints = self._tips = None

    def expand(self, path: Path, children: list[Node]) -> None:
        """Give the node at the end of `path` its children."""
        node = self.root
        node.packed = None
        for node in path:
            node.packed = None
        node.children = children
        if self._tips and (tip := self._tips.pop(node, None)):
            self._find_tips(self._tips, *tip)
        else:
            self._tips = None

    def end_of(self, path: Path) -> Node:
        return path[-1] if path else self.root

    def model_can_expand(self, path: Path) -> bool:
        """Whether the model has read all that comes before the end of `path`. For the root, it reads what it lacks."""
        if not path:
            return True
        parent_is_cached = len(path) == 1 or path[-2].page is not None
        return parent_is_cached and not self.table.pending

    def release(self) -> None:
        """Give all of its pages back."""
        self._release_pages(self.root)
        self.table.shrink(0)

    def frontier(self) -> list[Tip]:
        """The nodes that the target's `params` want expanded next, likeliest first."""
        tips = sorted(self._all_tips().values(), key=attrgetter("chance"), reverse=True)
        return tips[: self.params.max_branches or 1]

    def last_proposal(self) -> Node:
        """The end of the main line, which follows each node's first child. The root, if there is no guess."""
        node = self.root
        while node.children:
            node = node.children[0]
        return node

    def length_after(self, path: Path) -> int:
        """How many tokens the model has read at the end of `path`."""
        return len(self.model_text) + len(path)

    def unread_features(self, end: int) -> Any:
        """[positions, width]: the features that have come, from the first unread position up to `end`. Else None."""
        if self.features is None:
            return None
        (first, rows), start = self.features, self.table.computed
        return rows[start - first : end - first] if first <= start < min(first + len(rows), end) else None

    def allocate(self, path: Path) -> Sequence[Segment]:
        """Find a page for the last node of `path`. Returns the segments that expand it, or none if there is no room."""
        if not self.table.room_for_drafts:
            return ()
        node, parent, first = path[-1], self.end_of(path[:-1]), len(self.tokens)
        position = first + len(path) - 1
        # Of the nodes that fall into one page, the last has the copy that holds them all.
        last_in_a_page = path[PAGE_SIZE - 1 - first % PAGE_SIZE : -1 : PAGE_SIZE]
        pages: list[Any] = self.table.pages[: first // PAGE_SIZE] + [ancestor.page for ancestor in last_in_a_page]

        shared_page = None  # The one that holds the positions before it, unless it starts a page.
        if position % PAGE_SIZE:
            shared_page = self.table.pages[first // PAGE_SIZE] if parent is self.root else parent.page
        if shared_page is not None and not parent.has_a_child_with_a_page():  # Its slot is still free.
            node.page, fork = self._pool.hold(shared_page), None
        elif self._pool.available:
            node.page, fork = self._pool.take(), shared_page
        else:
            return ()
        pages.append(node.page)
        draft = Segment([node.token], position, pages, outputs=1, fork=fork)
        node.segment = self.table.branch(draft, (ancestor.segment for ancestor in path[:-1]))
        return (node.segment,)

    def _all_tips(self) -> dict[Node, Tip]:
        if self._tips is None:
            self._tips = {}
            self._find_tips(self._tips, 1.0, (), self.params.verifying)
        return self._tips

    def _find_tips(
        self,
        tips: dict[Node, Tip],
        chance: float,
        path: Path,
        verifying: TokenTree | None,
        length: int = 0,
        survival: float = 1.0,
    ) -> None:
        """Add the tips at or below the end of `path`. The arguments after `tips` are those of a `Tip`.

        A verdict is a path through the drafts under verification, and then one more token. A window follows each.
        """
        node = self.end_of(path)
        if verifying is None:
            self._find_window_tip(tips, chance, path, length, survival)
        elif node.children is None:
            tips[node] = Tip(chance, path, verifying)
        else:
            for child in node.children:
                if (child_chance := chance * child.confidence) >= self.params.min_branch_chance:
                    self._find_tips(tips, child_chance, (*path, child), verifying.get(child.token))

    def _find_window_tip(self, tips: dict[Node, Tip], chance: float, path: Path, length: int, survival: float) -> None:
        """Follow a window's proposals, and add where it must grow next, unless it is long enough or cannot grow."""
        node, params, room = self.end_of(path), self.params, self.request.max_length - len(self.tokens)
        runs_ahead = params.verifying is not None
        while len(path) < room and params.wants_more(length, survival):
            if (path and node.token in self.request.end_tokens) or (runs_ahead and chance < params.min_branch_chance):
                return
            if node.children is None:
                tips[node] = Tip(chance, path, None, length, survival)
            if not node.children:
                return
            node = node.children[0]
            path, length, survival = (*path, node), length + 1, survival * node.confidence
            if runs_ahead:
                chance *= node.confidence

    def _release_pages(self, node: Node) -> None:
        """Release the pages of the node and of all below it. Below one that has none, none has any."""
        if node.segment:
            self.table.drop_branch(node.segment)
        for child in node.children or ():
            if child.page is not None:
                self._release_pages(child)
