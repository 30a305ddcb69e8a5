"""The drafter's copy of one request: the committed text, and a tree of guesses that hangs from its end.

*Expanding* a node runs its token through the draft model, which gives it keys and values, and children. Those keys
and values go into the parent's page if no sibling is there yet, and else into a copy of it. So a branch costs one
page, and when the target commits a node's token, the text simply takes over the node's page.

A node can also get its child from a hint, without the model. It then has no page, and so neither can any below it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from heapq import nlargest
from operator import itemgetter
from typing import Any

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.drafter.lookup import Source
from foredraft.decoding.pages import PagePool, PageTable
from foredraft.decoding.protocol import Distribution, DraftParams, PackedGuess, TokenTree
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
    children: list["Node"] | None = None  # None until it is expanded; empty at a dead end. The first is the proposal.
    page: int | None = None  # A reference that it holds, if the model expanded it. The root's has gone to the text.
    packed: tuple[PackedGuess, ...] | None = None  # What `pack` gave, until something below changes.

    def child(self, token: int) -> "Node | None":
        return next((child for child in self.children or () if child.token == token), None)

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
Tip = tuple[float, Path]  # The chance that the text will pass through a node that is not expanded, and its path.


class DraftTree:
    """One request's text, guesses and pages."""

    def __init__(self, request: Request, sampler: Any, pool: PagePool, sources: list[Source]) -> None:
        self.request = request
        self.sampler = sampler  # The model's state for this request. The core only keeps it alive.
        self.tokens = list(request.prompt)  # The committed text, as far as the target has sent it.
        self.table = PageTable(pool, self.tokens, request.cache_salt, request.prompt)
        self.root = Node(self.tokens[-1])  # The last committed token.
        self.sources = sources  # Of hints.
        self.hit_rates: defaultdict[Hashable, DecayingMean] = defaultdict(DecayingMean)  # Of its guesses, by kind.
        self.params = DraftParams()  # The target's newest.
        self._pool = pool

    def commit(self, token: int) -> None:
        """Append a token to the text. If it was guessed, its subtree and its page are kept; the rest is dropped."""
        new_root = self.root.child(token) or Node(token)
        for child in self.root.children or ():
            if child is not new_root:
                self._release_pages(child)
        self.tokens.append(token)
        self.root = new_root
        if new_root.page is not None:
            self.table.adopt((len(self.tokens) - 1) // PAGE_SIZE, new_root.page)
            self.table.advance(len(self.tokens))
            new_root.page = None

    def drop_guesses_if_behind(self) -> None:
        """Forget the guesses if the model has not read the whole text, so that it reads on and guesses afresh."""
        if self.table.pending:
            self.root.children = self.root.packed = None

    def expand(self, path: Path, children: list[Node]) -> None:
        """Give the node at the end of `path` its children."""
        for node in (self.root, *path):
            node.packed = None
        self._end_of(path).children = children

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
        """The nodes that the target's `params` want expanded next, likeliest first.

        What the target is waiting for counts as certain.
        """
        if self.params.verifying is None:
            tip = self._window_tip((), 1.0)
            return [(1.0, tip[1])] if tip else []
        return nlargest(self.params.max_branches, self._verdict_tips(self.params.verifying, (), 1.0), key=itemgetter(0))

    def last_proposal(self) -> Node:
        """The end of the main line, which follows each node's first child. The root, if there is no guess."""
        node = self.root
        while node.children:
            node = node.children[0]
        return node

    def allocate(self, path: Path) -> Segment | None:
        """Find a page for the last node of `path`. Returns the segment that expands it, or None if there is no page."""
        *ancestors, node = path
        position = len(self.tokens) + len(ancestors)
        pages = self.table.pages.copy()
        for ancestor_position, ancestor in enumerate(ancestors, len(self.tokens)):
            assert ancestor.page is not None
            pages[ancestor_position // PAGE_SIZE :] = [ancestor.page]

        starts_a_page = position % PAGE_SIZE == 0
        siblings = (ancestors[-1] if ancestors else self.root).children or ()
        if not starts_a_page and all(sibling.page is None for sibling in siblings):  # Its slot is still free.
            node.page, fork = self._pool.hold(pages[-1]), None
        elif self._pool.available:
            node.page, fork = self._pool.take(), None if starts_a_page else pages[-1]
        else:
            return None
        pages[position // PAGE_SIZE :] = [node.page]
        return Segment([node.token], position, pages, outputs=1, fork=fork)

    def _end_of(self, path: Path) -> Node:
        return path[-1] if path else self.root

    def _verdict_tips(self, verifying: TokenTree, path: Path, chance: float) -> Iterator[Tip]:
        """The tip of the next window after each likely verdict that begins with `path`, whose chance is `chance`.

        A verdict is a path through the drafts under verification, and then one more token.
        """
        node, min_chance = self._end_of(path), self.params.min_branch_chance
        if node.children is None:
            yield chance, path
        for child in node.children or ():
            child_chance = chance * child.confidence
            if child_chance < min_chance:
                continue
            if child.token in verifying:
                yield from self._verdict_tips(verifying[child.token], (*path, child), child_chance)
            elif (tip := self._window_tip((*path, child), child_chance)) and tip[0] >= min_chance:
                yield tip

    def _window_tip(self, path: Path, chance: float) -> Tip | None:
        """Where the window that begins after `path` must grow next. None if it is long enough, or cannot grow."""
        node, length, survival = self._end_of(path), 0, 1.0
        room = self.request.max_length - len(self.tokens) - len(path)
        while length < room and self.params.wants_more(length, survival):
            if path and node.token in self.request.end_tokens:
                return None
            if node.children is None:
                return chance * survival, path
            if not node.children:
                return None
            node = node.children[0]
            path = (*path, node)
            length += 1
            survival *= node.confidence
        return None

    def _release_pages(self, node: Node) -> None:
        if node.page is not None:
            self._pool.release(node.page)
        for child in node.children or ():
            self._release_pages(child)
